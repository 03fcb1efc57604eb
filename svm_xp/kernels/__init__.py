"""Kernel formulas, and the Gram operators that serve their entries under a byte budget."""

from svm_xp.kernels.budget import Budget
from svm_xp.kernels.formulas import Kernel, LinearKernel
from svm_xp.kernels.gram import Gram, Layouts, Source
from svm_xp.kernels.operators import make_gram
from svm_xp.kernels.spec import KERNEL_NAMES, KernelSpec
from svm_xp.kernels.whole import holds_whole

__all__ = [
    "KERNEL_NAMES",
    "Budget",
    "Gram",
    "Kernel",
    "KernelSpec",
    "Layouts",
    "LinearKernel",
    "Source",
    "holds_whole",
    "make_gram",
]
