"""Hand-written Triton kernels, each beside its C twin, and what builds and launches them."""
