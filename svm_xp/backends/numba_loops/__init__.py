"""The CPU's compiled primitives: serial loops that release the GIL and that LLVM vectorises."""

from svm_xp.backends.numba_loops.elementwise import exp_in_place, power_in_place
from svm_xp.backends.numba_loops.products import add_weighted_rows, distances_into
from svm_xp.backends.numba_loops.sparse import sparse_product_into
from svm_xp.backends.numba_loops.steps import pair_steps

__all__ = ["add_weighted_rows", "distances_into", "exp_in_place", "pair_steps", "power_in_place", "sparse_product_into"]
