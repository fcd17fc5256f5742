"""Pytrees, checks of arguments, and the limits of the machine."""
