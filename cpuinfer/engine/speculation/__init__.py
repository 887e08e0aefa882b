"""Speculative decoding, which changes the number of steps and no bit."""
