"""Numba kernels, replayed from a tape."""
