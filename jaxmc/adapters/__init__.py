"""Tuning as pure functions, which work under jit, vmap, scan and shard_map."""
