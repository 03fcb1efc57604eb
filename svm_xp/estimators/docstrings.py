"""Documentation that several estimators share, written once."""

import inspect
from typing import TypeVar

Class = TypeVar("Class", bound=type)

PARTS = {
    "C": """
C : float, default=1.0
    The cost of an error. A larger one fits the training data more closely.""",
    "kernel": """
kernel : str or callable, default="rbf"
    One of "rbf", "linear", "poly", "sigmoid", "laplacian", "cosine", "tanimoto", "chi2" and "precomputed".
    A callable is given two sets of rows of your own X, a tile at a time, and returns their kernel matrix.
degree : int, default=3
    The degree of "poly".
coef0 : float, default=0.0
    The constant term of "poly" and "sigmoid".""",
    "gamma": """
gamma : {"scale", "auto"} or float, default="scale"
    The kernel's coefficient. "scale" is `1 / (n_features * X.var())`, with samples counted by their
    weights, and for "laplacian" the mean absolute deviation in place of the variance. For "chi2" it is
    `X.mean() / (n_features * deviation**2)`. "auto" is `1 / n_features`.""",
    "solver": """
tol : float, default=1e-3
    On convergence the KKT gap, recomputed in float64, is at most `2 * tol` in every problem.
shrinking : bool, default=True
    Whether variables that seem settled may be set aside for a while. It changes only the speed.
cache_size : "auto" or float, default="auto"
    The megabytes for kernel values, at least 32. "auto" takes up to a quarter of the free memory.
verbose : bool, default=False
    Whether to show a progress bar.
max_iter : int, default=-1
    The most pair steps in each binary problem, or -1 for no limit.
max_time : float, default=None
    The most seconds for the whole fit.
n_threads : int, default=None
    CPU threads. None follows BLAS's current number, and -1 uses every core.
device : {"cpu", "cuda", "cuda:N"}, default=None
    Where to compute. None follows the arrays. Results go back to where the arrays are.""",
    "warm_start": """
warm_start : bool, default=False
    Whether a fit on the same rows starts from the last solution.""",
    "classifier": """
probability : bool, default=False
    Whether to calibrate `predict_proba` on five folds. It does not change `predict`.
class_weight : dict, list of dicts or "balanced", default=None
    A factor on the weight of each sample of a class. "balanced" gives classes equal total weight.
    It applies to each column of y apart, and a list has a dict for each.
multiclass : {"ovo", "ovr"}, default="ovo"
    A machine for each pair of classes, which vote, or one for each class, whose scores compete.
decision_function_shape : {"ovr", "ovo"}, default="ovr"
    With `multiclass="ovo"`, whether `decision_function` has a column for each class or each pair.
break_ties : bool, default=False
    Whether equal votes go to the highest `decision_function`, not to the first class.
random_state : int or RandomState, default=None
    Seeds the folds of `probability=True`. None is a fixed seed.""",
    "attributes": """
support_ : array of shape (n_SV,)
    The rows of X that are support vectors, by class. Several outputs share them, in the order of X.
support_vectors_ : array of shape (n_SV, n_features)
    Those rows. Empty for a precomputed kernel.
n_support_ : array of shape (n_classes,) or (1,)
    How many there are in each class, or with several outputs in all.
dual_coef_ : array of shape (n_classes - 1, n_SV) or (1, n_SV)
    Their coefficients, in scikit-learn's layout. With `multiclass="ovr"`, a row for each class.
    With several outputs, a row for each binary problem.
intercept_ : array of shape (n_problems,)
    The constant of each binary problem. With several outputs, those of one follow those of another.
coef_ : array of shape (n_problems, n_features)
    The weight vectors, for the linear kernel only.
gamma_ : float
    The number that `gamma` stood for in the fit, or 0 if the kernel has none.
n_outputs_ : int
    The number of columns in y.
kkt_gap_ : ndarray of shape (n_problems,)
    How far each problem is from optimal, in the units of `tol`.
n_iter_ : ndarray of shape (n_problems,), or int if not a classifier and with one output
    The pair steps taken.
fit_status_ : int
    0 if every problem converged, else 1.
shape_fit_ : tuple
    The shape of the training data.
n_features_in_ : int
    The number of features.
feature_names_in_ : ndarray of shape (n_features,)
    Their names, if X had any.""",
    "classes": """
classes_ : array of shape (n_classes,)
    The labels, sorted. With several outputs, `classes_[j]` holds those of column `j`. But if y is a
    matrix of zeros and ones, its columns are the classes, numbered from 0, as in `OneVsRestClassifier`.
class_weight_ : ndarray of shape (n_classes,)
    The factor on each class, likewise for each column.""",
}


def with_shared_docs(cls: Class) -> Class:
    """Fill in each `{part}` of a class's docstring."""
    if cls.__doc__:
        cls.__doc__ = inspect.cleandoc(cls.__doc__).format(**{name: text.strip() for name, text in PARTS.items()})
    return cls
