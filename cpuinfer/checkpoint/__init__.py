"""Reads a checkpoint on disk into a model's spec and its tensors."""
