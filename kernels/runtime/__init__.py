"""Compiling operations, and running a plan of them on a pool of threads."""
