"""Tensors by role, and how each rank packs its share of them."""
