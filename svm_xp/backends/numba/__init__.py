"""The compiled primitives of the CPU. Numba is imported with `loops`, at their first use."""
