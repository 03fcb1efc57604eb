"""A fitted model as plain data."""

from dataclasses import dataclass
from typing import Any

import numpy as np
import scipy.sparse as sp

from svm_xp.backends import HostArray
from svm_xp.kernels import KernelSpec
from svm_xp.problems.scheme import Scheme


@dataclass(frozen=True, eq=False)
class Model:
    """Machine `m` decides by `sum(coefficients of m * K(x, support_vectors)) + intercept[m]`."""

    kernel: KernelSpec
    scheme: Scheme
    support: HostArray  # Rows of the training data, by class and then in order.
    support_vectors: Any  # Where the training data was. None for a precomputed kernel.
    n_support: HostArray  # For each class.
    dual_coef: HostArray  # (slots, support vectors): see `Scheme`.
    # The rest have a row for each machine.
    intercept: HostArray
    gap: HostArray
    steps: HostArray
    status: HostArray
    coef: Any = None  # The linear kernel's weight vectors, dense or CSR.
    # The slope and offset that turn a decision into log odds. A one-vs-rest machine may also have a slope on the tanh
    # of its decision, and then one on the decision of each other machine of its column.
    calibration: HostArray | None = None
    # For a classifier that LIBSVM fitted, the class numbers in its order: see `LibsvmDecider`.
    libsvm_order: HostArray | None = None

    def machine_coefficients(self) -> Any:
        """`dual_coef` unpacked, as a sparse `(machines, support vectors)` matrix."""
        slots, vectors = np.nonzero(self.dual_coef)
        classes = np.arange(self.scheme.n_classes).repeat(self.n_support)
        places = self.scheme.machines_by_slot[classes[vectors], slots], vectors
        return sp.csr_array((self.dual_coef[slots, vectors], places), (len(self.intercept), len(self.support)))
