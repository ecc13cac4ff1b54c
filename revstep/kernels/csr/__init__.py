"""The batched CSR gather.

`checks` makes a `Pattern` of a caller's arrays. `function` differentiates the gather, and
`operators` does so for tracers. `plans` prepares and runs the kernels, for which `backends`
chooses among `c_gather`, `triton_gather` and their plain twin, `torch_gather`.
"""
