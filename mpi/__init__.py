"""Launches MPI ranks, places them on cores, and carries messages between them."""
