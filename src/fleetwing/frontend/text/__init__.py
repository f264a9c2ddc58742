"""Between text and token ids: tokenizer, chat template, and reading a reply as it arrives."""
