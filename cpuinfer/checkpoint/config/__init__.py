"""Reading `config.json` and `generation_config.json`: what all families share."""
