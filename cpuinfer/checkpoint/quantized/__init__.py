"""Reads ready-made quantised checkpoints, as codes with scales and offsets."""
