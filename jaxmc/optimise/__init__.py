"""Modes and simulated annealing."""
