"""What is tried at start: known answers, and the fastest instruction."""
