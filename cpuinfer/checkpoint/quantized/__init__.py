"""Ready-made quantised checkpoints, read as codes with scales and offsets."""
