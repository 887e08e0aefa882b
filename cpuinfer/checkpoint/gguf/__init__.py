"""llama.cpp's files, read through the same families as any other checkpoint."""
