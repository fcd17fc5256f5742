"""Derivatives of expectations, normalisers and the evidence."""
