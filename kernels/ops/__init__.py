"""The operations of a model, other than its matrix products."""
