"""What all else stands on: specs, errors, checks, memory, the cache, and PyTorch's internals."""
