"""Ranks: launching them, placing them on cores, and talking between them."""
