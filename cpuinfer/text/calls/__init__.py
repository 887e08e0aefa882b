"""Readers and a writer for each model family's tool call syntax."""
