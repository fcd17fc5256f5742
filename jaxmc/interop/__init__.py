"""Models and kernels from other libraries. Each library is imported when it is first used."""
