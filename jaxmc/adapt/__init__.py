"""Tuning rules. Each turns what the chains just did into a better setting, in NumPy on the host."""
