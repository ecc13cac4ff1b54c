"""Native code: hand-written kernels, and the runtime that they share with generated ones.

step_table     what to do at each step, and where its arrays are
routine        a step's loaded code, and the call that runs a table
accumulators   the gradients' sums, and their flushes to float64
transfer       copies to a GPU that the host does not wait for
c/, include/   building C, planning its threads, and the headers that it includes
triton/        compiling and launching Triton, CUDA graphs, and the pieces of kernels
advection/     the advection–diffusion op, in Triton, C and PyTorch
csr/           the CSR gather, likewise
rounding/      rounding states for a tape of fewer bits, in C
"""
