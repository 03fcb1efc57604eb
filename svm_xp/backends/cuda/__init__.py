"""CuPy on one GPU, and its compiled form of SMO."""
