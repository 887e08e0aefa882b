"""Converts text to token ids and back, for each format of vocabulary."""
