"""NumPy references: slow, plain, and independent of the rest of the package."""
