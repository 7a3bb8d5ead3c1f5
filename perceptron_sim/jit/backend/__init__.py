"""All code that depends on numba and its internals. It is imported only on a cache miss."""
