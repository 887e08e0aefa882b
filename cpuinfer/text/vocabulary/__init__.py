"""The formats in which a tokenizer is stored."""
