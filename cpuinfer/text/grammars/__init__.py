"""Constrained decoding: a request's schemas become grammars, and those become token masks."""
