"""Programs that write a model in a peer's format. They run in the peers' environment."""
