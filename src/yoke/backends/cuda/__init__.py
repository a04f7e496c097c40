"""The `cuda` back end: Triton kernels, cuBLAS and CUDA graphs."""
