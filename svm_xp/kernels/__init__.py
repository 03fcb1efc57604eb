"""Kernel formulas, and sums of their entries."""

from svm_xp.kernels.formulas import Kernel, LinearKernel
from svm_xp.kernels.spec import KERNEL_NAMES, KernelSpec

__all__ = ["KERNEL_NAMES", "Kernel", "KernelSpec", "LinearKernel"]
