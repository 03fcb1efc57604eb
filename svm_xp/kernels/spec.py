"""A kernel as plain parameters, which is how a model stores it."""

from collections.abc import Callable
from dataclasses import dataclass
from typing import Any

from svm_xp.backends import Backend, HostArray
from svm_xp.kernels import formulas
from svm_xp.kernels.chi2 import Chi2Kernel
from svm_xp.kernels.cosine import CosineKernel
from svm_xp.kernels.supplied import CallableKernel, PrecomputedKernel
from svm_xp.kernels.tanimoto import TanimotoKernel

FORMULAS: dict[str, type[formulas.FeatureKernel]] = {
    "linear": formulas.LinearKernel,
    "poly": formulas.PolynomialKernel,
    "rbf": formulas.RbfKernel,
    "sigmoid": formulas.SigmoidKernel,
    "laplacian": formulas.LaplacianKernel,
    "cosine": CosineKernel,
    "tanimoto": TanimotoKernel,
    "chi2": Chi2Kernel,
}
KERNEL_NAMES = (*FORMULAS, "precomputed")


@dataclass(frozen=True)
class KernelSpec:
    name: str | Callable[..., Any]
    gamma: float
    degree: int
    coef0: float

    def bind(
        self,
        backend: Backend,
        X: Any,
        rows: HostArray,
        *,
        training: bool,
        zero_sum: bool,
        sparsify: bool = True,
    ) -> formulas.Kernel:
        """Set the kernel up for `X[rows]`.

        `zero_sum` says that the coefficients will sum to zero. Moving the origin then changes
        only the intercept of a linear model. `sparsify` lets dense data of mostly zeros become sparse.
        """
        if callable(self.name):
            return CallableKernel(backend, self.name, training=training)
        if self.name == "precomputed":
            return PrecomputedKernel(backend, X if training else None)
        centred = self.name in ("rbf", "laplacian") or (self.name == "linear" and zero_sum)
        kind, sparsify = FORMULAS[self.name], sparsify and self.name != "laplacian"
        centring = kind.centring_type(backend, X, rows, centred=centred, sparsify=sparsify)
        return kind(centring, self.gamma, self.degree, self.coef0)
