"""Finds the files of a checkpoint, and where each tensor lies in them."""
