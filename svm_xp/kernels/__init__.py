"""Kernel formulas, and the Gram operators that serve their entries under a byte budget."""

from svm_xp.kernels.formulas import Kernel, LinearKernel
from svm_xp.kernels.gram import Gram, Layouts
from svm_xp.kernels.operators import MIN_BUDGET_BYTES, Budget, holds_whole, make_gram
from svm_xp.kernels.spec import KERNEL_NAMES, KernelSpec

__all__ = [
    "KERNEL_NAMES",
    "MIN_BUDGET_BYTES",
    "Budget",
    "Gram",
    "Kernel",
    "KernelSpec",
    "Layouts",
    "LinearKernel",
    "holds_whole",
    "make_gram",
]
