"""Documentation that the two searches share."""

import inspect

from svm_xp.estimators.docstrings import Class, with_shared_docs

PARAMETERS = """\
Cs : int or sequence of float, default=6
    The values of C, or how many: they then rise from 1/4 by factors of 4, in units of the standard
    deviation of y for regression. If the best cell is on the edge of such a default grid, `fit` warns.
gammas : int or sequence, default=5
    The values of gamma, or how many: they then lie around "scale", a factor of 4 apart.
preprocessor : transformer, default=None
    Such as a scaler or a vectorizer. It is fitted on each fold's training rows, without their weights,
    and `best_estimator_` is then a `Pipeline` of the steps "preprocessor" and "svm".
cv : int, splitter or iterable, default=5
    The folds, as in `GridSearchCV`.
scoring : str, callable, list or dict, default=None
    The scorer. None is the estimator's `score`. For several metrics, give a list of names, a dict of
    scorers, or a callable that returns a dict.
refit : bool, str or callable, default=True
    Whether to fit the best cell to all the data, which `predict` and `score` need. With several metrics,
    the name of the one that chooses it. A callable is given `cv_results_` and returns the cell's index.
return_train_score : bool, default=False
    Whether `cv_results_` also has the scores on each fold's training rows.
error_score : float or "raise", default=nan
    The score where a fit or a scorer fails, with a warning. With "raise", the error ends the search.
n_jobs : int, default=None
    The joblib tasks among which the grid is shared. One task already uses every core."""

ATTRIBUTES = """\
best_params_ : dict
    The cell with the best mean score. With several metrics, only if `refit` chooses one.
best_score_ : float
    That score, unless `refit` is a callable.
best_index_ : int
    Its place in `cv_results_`.
best_estimator_ : estimator
    The model with those parameters, fitted to all the data, unless `refit=False`. It makes the predictions.
cv_results_ : dict of arrays
    The parameters, scores and times of each cell, as in `GridSearchCV`.
scorer_ : callable or dict
    The scorer, or the scorers by name.
multimetric_ : bool
    Whether there are several metrics.
n_splits_ : int
    The number of folds.
refit_time_ : float
    The seconds that fitting `best_estimator_` took."""


def with_search_docs(cls: Class) -> Class:
    if cls.__doc__:
        text = inspect.cleandoc(cls.__doc__)
        cls.__doc__ = text.replace("{search}", PARAMETERS).replace("{search_attributes}", ATTRIBUTES)
    return with_shared_docs(cls)
