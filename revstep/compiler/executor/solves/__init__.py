"""Iterative solves, differentiated by the implicit function theorem. From the top down:

calls.py      a solve of the user's closures, alone or inside a step
function.py   the autograd Function, whose derivatives are solves again
solver.py     takes one system to its tolerance, or raises
singular.py   finds the part of a right-hand side that a singular operator cannot reach
krylov.py     restarts a Krylov method until its true residual is small
failures.py   the error, and what it says of the cause
iteration.py  takes a method's steps until all members of a batch have stopped
graphs.py     a method's step as graphs, with those of the operator and preconditioner inside
methods.py    conjugate gradients, BiCGStab and the fixed-point iteration
vectors.py    the arithmetic of vectors in PyTorch
embedding.py  a map's graph as part of another
closures.py   makes a map of the user's function
maps.py       functions of a vector, and their Jacobians, transposes and batches
"""
