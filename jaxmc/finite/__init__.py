"""Exact analysis of finite Markov chains: matrices in, numbers out."""
