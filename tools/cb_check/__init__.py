"""The determinism checker."""
