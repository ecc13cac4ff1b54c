"""Where recorded states live. Tapes know nothing of kernels."""
