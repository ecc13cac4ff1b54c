"""The kernels that round states for a tape of fewer bits, and widen them again.

`tape/compressed.py` defines the format, and has their PyTorch twin.
"""
