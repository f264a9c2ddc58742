"""Between text and token ids: tokenizer, chat template, and parsing a reply as it arrives."""
