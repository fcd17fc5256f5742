"""Monte Carlo without chains."""
