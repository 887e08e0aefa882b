"""Which sequence holds which state, and what is kept for later requests."""
