"""Reads a host's cores and memory, and divides them among its ranks."""
