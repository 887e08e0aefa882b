"""The decoder as a plan of kernels, and the runner that executes one batch on it."""
