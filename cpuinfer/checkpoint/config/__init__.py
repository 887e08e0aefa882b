"""Reads `config.json` and `generation_config.json`, in the ways that all families share."""
