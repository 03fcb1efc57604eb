"""Choose the cheapest way to serve a Gram matrix."""

import numpy as np

from svm_xp.kernels.budget import Budget
from svm_xp.kernels.formulas import LinearKernel
from svm_xp.kernels.gram import Gram, Layouts, Source, overflow_error
from svm_xp.kernels.matrix import MatrixGram
from svm_xp.kernels.strips import CachedGram, LinearGram
from svm_xp.kernels.supplied import PrecomputedKernel
from svm_xp.kernels.whole import WholeGram

# With less work than this, float32 saves less than its check costs.
MIN_NANOSECONDS_FOR_FLOAT32 = 3e5
# With this many rows for each feature, two passes over the data beat reading kernel rows.
ROWS_PER_LINEAR_FEATURE = 10


def make_gram(source: Source, layouts: Layouts, budget: Budget, *, whole: bool) -> Gram:
    kernel, backend = source.kernel, source.kernel.backend
    operator: type[Gram] = WholeGram if whole else CachedGram
    if not whole and isinstance(kernel, LinearKernel) and layouts.width > ROWS_PER_LINEAR_FEATURE * kernel.frame.width:
        operator = LinearGram
    elif not whole and len(layouts.starts) == 2 and _suits_matrix(source):
        operator = MatrixGram
    nanoseconds = len(layouts.rows) * layouts.width**2 * kernel.entry_nanoseconds
    quick = kernel.may_use_float32 and operator is not LinearGram and nanoseconds > MIN_NANOSECONDS_FOR_FLOAT32
    quick = quick and backend.has_true_float32()
    if backend.host_real == np.float32 and not backend.has_true_float32():
        raise ValueError(
            f"X is on {backend.device}, which has no float64 and is set to round float32 matrix products, so tol "
            "cannot be checked. Switch that rounding (TF32) off, or use device='cpu'."
        )
    embedding = source.embed(backend.xp.float32 if quick else backend.real)
    if not embedding.size.max() < np.finfo(backend.host_real).max ** 0.48:
        raise overflow_error()
    if quick and not embedding.suits_float32():
        embedding = source.embed(backend.real)
    return operator(source, embedding, layouts, budget)


def _suits_matrix(source: Source) -> bool:
    kernel = source.kernel
    if isinstance(kernel, PrecomputedKernel):  # Its rows are summed as they are.
        return bool(source.X.dtype == kernel.backend.real)
    return kernel.is_dear
