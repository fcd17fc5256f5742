"""How fast a kernel mixes, and whether it is right: couplings, exact matrices and a test."""
