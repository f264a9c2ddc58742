"""The Python API: `LLM` and `AsyncLLM`, thin layers over a runtime and the batch runner."""
