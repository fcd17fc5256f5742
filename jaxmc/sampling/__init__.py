"""`sample`: starts, the loop over chunks, stopping and fallbacks."""
