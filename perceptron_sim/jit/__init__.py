"""Compilation of plain Python kernels for a CPU or a GPU, and the cache of compiled code.

This package is independent of the model. Compilation is divided between two tools:

1. numba lowers a function to LLVM bitcode, a *compilation unit* (units.py). That is slow, so it
   leaves sizes, flags and the model's functions as symbols (symbols.py), and serves all models.
2. LLVM links the units of one model and generates code (linker.py). kernel.py and ptx.py do this
   for a CPU and for a GPU.

Only `backend` imports numba: if a unit is missing from the cache, or calls numba's C library.
"""
