"""Support vector classification."""

from collections.abc import Callable
from decimal import ROUND_DOWN, Context
from typing import Any

import numpy as np

from svm_xp.backends import HostArray
from svm_xp.estimators.classifier_base import BaseClassifier
from svm_xp.estimators.docstrings import with_shared_docs
from svm_xp.estimators.parameters import store_parameters
from svm_xp.problems.formulations import CClassification, Formulation, NuClassification, largest_feasible_nu


@with_shared_docs
class SVC(BaseClassifier):
    """C-support vector classification.

    Parameters
    ----------
    {C}
    {kernel}
    {gamma}
    {solver}
    {warm_start}
    {classifier}

    Attributes
    ----------
    {classes}
    {attributes}

    Examples
    --------
    >>> from svm_xp import SVC
    >>> model = SVC().fit([[0.0], [1.0], [3.0], [4.0]], ["low", "low", "high", "high"])
    >>> model.predict([[3.5]]).tolist()
    ['high']
    """

    C: float

    def __init__(
        self,
        *,
        C: float = 1.0,
        kernel: str | Callable[..., Any] = "rbf",
        degree: int = 3,
        gamma: float | str = "scale",
        coef0: float = 0.0,
        tol: float = 1e-3,
        shrinking: bool = True,
        cache_size: float | str = "auto",
        verbose: bool | int = False,
        max_iter: int = -1,
        max_time: float | None = None,
        warm_start: bool = False,
        n_threads: int | None = None,
        device: str | None = None,
        probability: bool = False,
        class_weight: dict[Any, float] | str | None = None,
        multiclass: str = "ovo",
        decision_function_shape: str = "ovr",
        break_ties: bool = False,
        random_state: int | np.random.RandomState | None = None,
    ) -> None:
        store_parameters(self, locals())

    def _formulation(self) -> Formulation:
        return CClassification(C=self.C)


@with_shared_docs
class NuSVC(BaseClassifier):
    """Nu-support vector classification.

    Parameters
    ----------
    nu : float, default=0.5
        At most this share of the weight is margin errors, and at least this share support vectors.
    {kernel}
    {gamma}
    {solver}
    {warm_start}
    {classifier}

    Attributes
    ----------
    {classes}
    {attributes}

    Examples
    --------
    >>> from svm_xp import NuSVC
    >>> model = NuSVC().fit([[0.0], [1.0], [3.0], [4.0]], ["low", "low", "high", "high"])
    >>> model.predict([[0.5]]).tolist()
    ['low']
    """

    nu: float

    def __init__(
        self,
        *,
        nu: float = 0.5,
        kernel: str | Callable[..., Any] = "rbf",
        degree: int = 3,
        gamma: float | str = "scale",
        coef0: float = 0.0,
        tol: float = 1e-3,
        shrinking: bool = True,
        cache_size: float | str = "auto",
        verbose: bool | int = False,
        max_iter: int = -1,
        max_time: float | None = None,
        warm_start: bool = False,
        n_threads: int | None = None,
        device: str | None = None,
        probability: bool = False,
        class_weight: dict[Any, float] | str | None = None,
        multiclass: str = "ovo",
        decision_function_shape: str = "ovr",
        break_ties: bool = False,
        random_state: int | np.random.RandomState | None = None,
    ) -> None:
        store_parameters(self, locals())

    def _formulation(self) -> Formulation:
        return NuClassification(nu=self.nu)

    def _check_class_totals(self, totals: HostArray) -> None:
        limit = largest_feasible_nu(totals, one_vs_rest=self.multiclass == "ovr")
        if self.nu > limit * (1 + 1e-12):
            shown = Context(prec=3, rounding=ROUND_DOWN).create_decimal(limit * (1 + 1e-13))
            raise ValueError(
                f"The specified nu is infeasible: nu={self.nu} cannot be met when the classes' total weights range "
                f"from {totals[totals > 0].min():g} to {totals.max():g}. Use nu <= {float(shown):g}, or "
                "class_weight='balanced'."
            )
