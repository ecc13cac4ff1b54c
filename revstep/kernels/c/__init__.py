"""Building C with the system's compiler, and running it on OpenMP threads."""
