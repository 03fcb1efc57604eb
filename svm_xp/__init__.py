"""Fast, exact kernel support vector machines for NumPy and CuPy, with scikit-learn's interface."""

from svm_xp.estimators.classifiers import SVC, NuSVC
from svm_xp.estimators.one_class import OneClassSVM
from svm_xp.estimators.regressors import SVR, NuSVR
from svm_xp.importing import from_libsvm, from_sklearn
from svm_xp.loading import ESTIMATORS as _ESTIMATORS
from svm_xp.loading import load
from svm_xp.search.estimators import SVCCV, SVRCV

__all__ = ["SVC", "SVCCV", "SVR", "SVRCV", "NuSVC", "NuSVR", "OneClassSVM", "from_libsvm", "from_sklearn", "load"]
__version__ = "0.4.0"

# Pickles then name the public path, and survive any move of the private modules.
for _estimator in _ESTIMATORS.values():
    _estimator.__module__ = __name__
