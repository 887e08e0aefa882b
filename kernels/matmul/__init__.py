"""Matrix products: weight formats, activations, dot instructions and tiles."""
