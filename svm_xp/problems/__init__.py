"""Turn data into duals (formulations, class pairs, folds), and solutions into a model."""
