"""From settings to running models: `resolve`, then `build`, then `start`."""
