"""A checkpoint's files, its tokenizer and its generation settings. No torch."""
