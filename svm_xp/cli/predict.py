"""`svm-xp predict`: apply a model file to a data file."""

from typing import Any

import numpy as np
import scipy.sparse as sp
from sklearn.base import is_regressor

from svm_xp.cli import report
from svm_xp.cli.flags import SHARED_FLAGS, Syntax, choice, refuse_to_overwrite
from svm_xp.importing import columns_needed, estimator_for
from svm_xp.storage import libsvm_file
from svm_xp.storage.files import replacing
from svm_xp.storage.libsvm_data import read_data, with_columns
from svm_xp.storage.libsvm_model import LibsvmModel

SYNTAX = Syntax(
    "svm-xp predict [options] test_file model_file output_file",
    {"-b": choice("probability", 0, "1 to write probability estimates (default 0)"), **SHARED_FLAGS},
    file_counts=(3,),
)


def run(options: dict[str, Any], files: list[str]) -> None:
    test_file, model_file, output_file = files
    refuse_to_overwrite(output_file, test_file, model_file)
    model = libsvm_file.read(model_file)
    labels, notes = model.labels, []
    if options["probability"] and model.prob_a is None:
        raise ValueError(f"{model_file} has no probability estimates. Train it with -b 1, or leave out -b 1 here.")
    if model.prob_a is not None and not options["probability"]:
        notes.append("Model supports probability estimates, but disabled in prediction.")
    elif model.prob_a is not None and labels is None:
        notes.append(report.laplace_note(model.prob_a[0]))

    with replacing(output_file) as file:
        X, y = read_data(test_file)
        estimator, X = _on_shared_columns(model, X, test_file)
        estimator.set_params(device=options["device"], n_threads=options["n_threads"])
        if options["probability"] and labels is not None:
            chances = estimator.predict_proba(X)
            chances = chances[:, np.searchsorted(estimator.classes_, labels)]
            predicted, header = labels[chances.argmax(axis=1)], " ".join(map(str, ["labels", *labels]))
            formats = ["%d"] + ["%g"] * len(labels)
            np.savetxt(file, np.column_stack([predicted, chances]), formats, header=header, comments="")
        else:
            predicted = estimator.predict(X)
            file.write("".join(f"{value:.17g}\n" for value in predicted.tolist()).encode())

    if is_regressor(estimator):
        error, correlation = report.regression_scores(y, predicted)
        notes.append(f"Mean squared error = {error:g} (regression)")
        notes.append(f"Squared correlation coefficient = {correlation:g} (regression)")
    else:
        n_right = np.count_nonzero(predicted == y)
        notes.append(f"Accuracy = {100 * n_right / len(y):g}% ({n_right}/{len(y)}) (classification)")
    if not options["quiet"]:
        print(*notes, sep="\n")


def _on_shared_columns(model: LibsvmModel, X: Any, path: str) -> tuple[Any, Any]:
    """The model's estimator, and the samples in its columns.

    What either file lacks is zero. A feature that only the samples have still counts in the RBF kernel's distances.
    """
    needed = columns_needed(model, first_index=0)
    if model.vectors is not None:
        width = max(needed, X.shape[1])
        return estimator_for(model, 0, width), with_columns(X, 0, width)
    if X.shape[1] - 1 < needed:
        raise ValueError(
            f"{path} has kernel values up to index {X.shape[1] - 1}, and the model needs them up to {needed}. With a "
            "precomputed kernel, each line has one for every training sample."
        )
    X = with_columns(X, 1, needed)
    return estimator_for(model, 1, needed), X.toarray() if sp.issparse(X) else X
