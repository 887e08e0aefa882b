"""The path from a request to its deltas, shared by the server, the Python API and the terminal."""
