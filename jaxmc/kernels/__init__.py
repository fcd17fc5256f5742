"""One file for each Markov kernel."""
