"""Loops under `torch.func`, forward mode and higher derivatives."""
