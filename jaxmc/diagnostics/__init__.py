"""Convergence diagnostics: arrays in, numbers out, in NumPy on the host."""
