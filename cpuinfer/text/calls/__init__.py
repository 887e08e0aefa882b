"""Tool calls, in the syntax of each family."""
