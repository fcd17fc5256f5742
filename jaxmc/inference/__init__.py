"""`sample`: starts, warm-up, stopping, and the result with its verdict."""
