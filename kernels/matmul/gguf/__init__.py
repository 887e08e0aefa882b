"""Products with GGUF's block types, on the file's own bits."""
