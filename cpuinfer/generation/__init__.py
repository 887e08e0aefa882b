"""From a request to its events, for the server, the Python API and the terminal."""
