"""Runs what the compiler makes.

`compiling` decides whether a call is fused, and gives a `CompiledCall`. That gives a `Loop`: from
`compiled` if the whole step is fused, and else from `partial`.
"""
