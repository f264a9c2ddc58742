"""Between text and token ids: tokenizer, chat template, detokenizing and stop strings."""
