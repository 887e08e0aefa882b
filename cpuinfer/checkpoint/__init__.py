"""Checkpoints on disk, read into one description of a decoder and its tensors."""
