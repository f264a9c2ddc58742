"""The Python API: text and messages in, results and streams out."""
