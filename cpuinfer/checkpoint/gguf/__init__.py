"""Reads llama.cpp's GGUF files, through the same families as any other checkpoint."""
