"""`python -m revstep --check`: each kind of kernel against eager autograd, on the user's device."""
