"""Cross-validated searches over C, gamma and epsilon."""
