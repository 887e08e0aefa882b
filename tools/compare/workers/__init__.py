"""One program per engine. Each runs in its engine's environment and imports no other."""
