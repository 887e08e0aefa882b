"""Continuous batching over token ids: requests, pages, scheduling."""
