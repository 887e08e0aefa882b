"""Tables that are read by token id."""
