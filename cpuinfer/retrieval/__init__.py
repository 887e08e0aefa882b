"""Embedding and reranking, for the server and the Python API."""
