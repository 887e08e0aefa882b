"""Reads embedders, which turn a text into a vector, and rerankers, which score a pair of texts."""
