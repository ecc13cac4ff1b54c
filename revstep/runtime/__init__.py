"""Loops and steppers, and the autograd Functions that drive them over a tape."""
