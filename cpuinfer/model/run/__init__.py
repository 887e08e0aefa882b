"""Running a built model: batches, their state, and sampling."""
