"""Layers with a recurrent state: convolutions, Gated DeltaNet and Mamba-2."""
