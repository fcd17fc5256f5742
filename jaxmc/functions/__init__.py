"""How users' functions are traced and called: afresh, in full precision, and with their indices checked."""
