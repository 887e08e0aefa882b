"""The command line. It alone may import from every layer."""
