"""`svm-xp train`: fit a data file and write the model, or cross-validate."""

import math
import sys
import warnings
from dataclasses import replace
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np
from sklearn.base import clone, is_classifier, is_regressor

from svm_xp.backends import HostArray
from svm_xp.cli import report
from svm_xp.cli.flags import SHARED_FLAGS, Flag, Syntax, choice, refuse_to_overwrite
from svm_xp.estimators.parameters import RULES
from svm_xp.estimators.reporting import open_bar
from svm_xp.loading import ESTIMATORS
from svm_xp.storage import libsvm_file
from svm_xp.storage.files import replacing
from svm_xp.storage.libsvm_data import read_data, with_columns
from svm_xp.storage.libsvm_model import KERNEL_TYPES, SVM_TYPES, LibsvmModel

NOT_NEGATIVE = RULES["epsilon"]
SYNTAX = Syntax(
    "svm-xp train [options] training_file [model_file]",
    {
        "-s": choice("type", 0, "0 C-SVC, 1 nu-SVC, 2 one-class SVM, 3 epsilon-SVR, 4 nu-SVR (default 0)", 5),
        "-t": choice("kernel", 2, "kernel: 0 linear, 1 polynomial, 2 RBF, 3 sigmoid, 4 precomputed (default 2)", 5),
        "-d": Flag("degree", int, 3, "degree of the polynomial kernel (default 3)"),
        "-g": Flag("gamma", float, 0.0, "gamma of the kernel (default 1 / the largest feature index)", NOT_NEGATIVE),
        "-r": Flag("coef0", float, 0.0, "coef0 of the polynomial and sigmoid kernels (default 0)"),
        "-c": Flag("C", float, 1.0, "C of C-SVC, epsilon-SVR and nu-SVR (default 1)"),
        "-n": Flag("nu", float, 0.5, "nu of nu-SVC, one-class SVM and nu-SVR (default 0.5)"),
        "-p": Flag("epsilon", float, 0.1, "epsilon of epsilon-SVR (default 0.1)"),
        "-m": Flag("cache_size", float, "auto", "cache in MB (default: chosen from the free memory)", RULES["C"]),
        "-e": Flag("tol", float, 1e-3, "tolerance at which to stop (default 0.001)"),
        "-h": choice("shrinking", 1, "1 to use shrinking, 0 not to (default 1)"),
        "-b": choice("probability", 0, "1 to train for probability estimates (default 0)"),
        "-wi": Flag("weights", float, (), "multiply C by x for the label i, as in -w-1 5 (C-SVC only)", NOT_NEGATIVE),
        "-v": Flag(
            "n_folds", int, 0, "cross-validate on x folds, and write no model", (lambda n: n >= 2, "at least 2")
        ),
        **SHARED_FLAGS,
    },
    file_counts=(1, 2),
)
ERROR_FOLDS = 5  # From these, a regressor's errors are estimated.
OUTLIER_DEVIATIONS = 5


def run(options: dict[str, Any], files: list[str]) -> None:
    data_file, model_file = files[0], files[1] if len(files) == 2 else f"{Path(files[0]).name}.model"
    estimator = _estimator(options)
    if options["n_folds"]:
        X, y, _ = _prepare(estimator, options, data_file)
        _print_cross_validation(estimator, X, y, options["n_folds"])
        return
    refuse_to_overwrite(model_file, data_file)
    with replacing(model_file) as file:  # Before the fit, so that none is lost to a path that cannot be written.
        X, y, layout = _prepare(estimator, options, data_file)
        model = layout.applied_to(LibsvmModel.of(estimator.fit(X, y)))
        if options["probability"] and is_regressor(estimator):
            model = replace(model, prob_a=np.array([_laplace_scale(estimator, X, y)]))
        libsvm_file.write(file, model, layout.first_index)
    if not options["quiet"]:
        print(*report.training_report(estimator.set_params(verbose=False), X, y), sep="\n")
        if model.prob_a is not None and is_regressor(estimator):
            print(report.laplace_note(model.prob_a[0]))


def _estimator(options: dict[str, Any]) -> Any:
    name = list(SVM_TYPES.values())[options["type"]]
    if options["probability"] and name == "OneClassSVM":
        raise ValueError("a one-class SVM (-s 2) has no probability estimates. Leave out -b 1.")
    if options["weights"] and name != "SVC":
        warnings.warn("only C-SVC (-s 0) has class weights, so -w is ignored.", stacklevel=1)
    settings = options | {
        "kernel": list(KERNEL_TYPES.values())[options["kernel"]],
        "shrinking": bool(options["shrinking"]),
        "probability": bool(options["probability"]),
        "decision_function_shape": "ovo",
        "verbose": sys.stderr.isatty() and not options["quiet"],
    }
    estimator = ESTIMATORS[name]()
    return estimator.set_params(**{key: settings[key] for key in estimator.get_params().keys() & settings.keys()})


class Layout(NamedTuple):
    """How the file's labels and indices relate to the arrays that are fitted."""

    labels: HostArray | None  # Of each class number.
    first_index: int  # Of the first column.
    sample_numbers: HostArray | None  # With a precomputed kernel.

    def applied_to(self, model: LibsvmModel) -> LibsvmModel:
        support = model.support if self.sample_numbers is None else self.sample_numbers[model.support] - 1
        return replace(model, labels=self.labels, support=support)


def _prepare(estimator: Any, options: dict[str, Any], path: str) -> tuple[Any, HostArray, Layout]:
    """Read the data, and set the parameters that depend on it."""
    X, y = read_data(path)
    largest_index, first_index = max(1, X.shape[1] - 1), 0 if (X.indices == 0).any() else 1
    estimator.set_params(gamma=options["gamma"] or 1 / largest_index)
    labels = numbers = None
    if is_classifier(estimator):
        labels, y = _classes_in_order_seen(y, path)
    if options["weights"] and options["type"] == 0:
        estimator.set_params(class_weight=_class_weights(options["weights"], labels))
    if estimator.kernel == "precomputed":
        numbers = libsvm_file.sample_numbers(X, path)
        if numbers.max() > largest_index:
            raise ValueError(f"{path} has a sample 0:{numbers.max()}, but kernel values only up to {largest_index}.")
        X = X[:, numbers].toarray()
    else:
        X = with_columns(X, first_index, largest_index + 1 - first_index)
    return X, y, Layout(labels, first_index, numbers)


def _classes_in_order_seen(y: HostArray, path: str) -> tuple[HostArray, HostArray]:
    """LIBSVM's order, which settles tied votes and the columns of probabilities, and each sample's class number."""
    if not (usable := libsvm_file.is_label(y)).all():
        raise ValueError(
            f"{path} has the label {y[~usable][0]}, and classes must be 32-bit integers. For regression, use -s 3."
        )
    labels, first_seen, classes = np.unique(y.astype(np.int64), return_index=True, return_inverse=True)
    if len(labels) < 2:
        raise ValueError(f"{path} has only the label {labels[0]}. To learn one class, use -s 2.")
    order = np.array([1, 0]) if labels.tolist() == [-1, 1] else np.argsort(first_seen)  # +1 is always the positive.
    return labels[order], np.argsort(order)[classes]


def _class_weights(weights: list[tuple[int, float]], labels: Any) -> dict[int, float]:
    for stray in sorted({label for label, _ in weights} - set(labels.tolist())):
        warnings.warn(f"class label {stray} specified in weight is not found", stacklevel=1)
    return {number: math.prod(weight for label, weight in weights if label == own) for number, own in enumerate(labels)}


def _print_cross_validation(estimator: Any, X: Any, y: HostArray, n_folds: int) -> None:
    if n_folds > len(y):
        warnings.warn(f"-v {n_folds} is more than the {len(y)} samples, so each is a fold.", stacklevel=1)
    predicted = _held_out_predictions(estimator, X, y, n_folds)
    if is_regressor(estimator):
        error, correlation = report.regression_scores(y, predicted)
        print(f"Cross Validation Mean squared error = {error:g}")
        print(f"Cross Validation Squared correlation coefficient = {correlation:g}")
    else:
        print(f"Cross Validation Accuracy = {100 * np.mean(predicted == y):g}%")


def _held_out_predictions(estimator: Any, X: Any, y: HostArray, n_folds: int) -> HostArray:
    """scikit-learn's splitters refuse classes with fewer samples than folds, which LIBSVM takes."""
    if len(y) < 2:
        raise ValueError("cross-validation needs at least 2 samples.")
    n_folds, strata = min(n_folds, len(y)), y if is_classifier(estimator) else np.zeros(len(y))
    order = np.lexsort((np.random.default_rng(0).random(len(y)), strata))
    model, predicted = clone(estimator).set_params(verbose=False), np.empty_like(y)
    for fold in open_bar(iterable=range(n_folds), desc="Cross-validation", unit="fold", disable=not estimator.verbose):
        test = order[fold::n_folds]
        train = np.setdiff1d(order, test)
        if is_classifier(model) and np.ptp(y[train]) == 0:
            predicted[test] = y[train[0]]
            continue
        seen, unseen = (X[np.ix_(rows, train)] if model.kernel == "precomputed" else X[rows] for rows in (train, test))
        model.fit(seen, y[train])
        by_chances = hasattr(model, "predict_proba")
        predicted[test] = model.classes_[model.predict_proba(unseen).argmax(1)] if by_chances else model.predict(unseen)
    return predicted


def _laplace_scale(estimator: Any, X: Any, y: HostArray) -> float:
    """The mean absolute error on held-out samples, without outliers."""
    errors = np.abs(y - _held_out_predictions(estimator, X, y, ERROR_FOLDS))
    deviation = math.sqrt(2) * errors.mean()  # Of a Laplace distribution.
    return errors[errors <= OUTLIER_DEVIATIONS * deviation].mean()
