"""Triton kernels and their launchers. No autograd, and no import from the rest of the package."""
