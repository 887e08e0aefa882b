"""Guessing tokens ahead, which changes the number of steps and no bit."""
