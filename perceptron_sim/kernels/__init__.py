"""Code shared by all kernels of a model: lanes, random numbers and user-defined functions."""
