"""scikit-learn's conventions: parameters, validation, labels, fitted attributes and warnings."""
