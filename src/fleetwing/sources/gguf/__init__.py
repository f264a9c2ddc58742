"""GGUF, the format of llama.cpp: one file with a model's settings, tokenizer and tensors.

`header` parses a file, and `tensors` reads its values. `architectures`, `modules`, `configs`, `hybrids`,
`towers` and `tokenizer` undo what llama.cpp's converter did, so that `source` can speak as `transformers`
does. `names` finds a model's files among others, and `repos` fetches them from the hub.
"""
