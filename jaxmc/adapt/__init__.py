"""Warm-up: the adapters that tune kernels, and the loop that feeds them."""
