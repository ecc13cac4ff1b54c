"""The finite-element pieces of poisson.py."""
