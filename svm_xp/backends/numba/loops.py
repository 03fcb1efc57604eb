"""The entry points: serial loops that release the GIL and that LLVM vectorises."""

from svm_xp.backends.numba.elementwise import exp_in_place, power_in_place, tanimoto_in_place
from svm_xp.backends.numba.integer_products import COLUMNS, LANES, integer_products_into
from svm_xp.backends.numba.kernel_sums import add_kernel_sums
from svm_xp.backends.numba.lazy_rows import LazyRows
from svm_xp.backends.numba.products import (
    add_weighted_rows,
    bit_products_into,
    distances_into,
    list_products_above,
    submatrix_into,
)
from svm_xp.backends.numba.rows import Rows
from svm_xp.backends.numba.smo import smo
from svm_xp.backends.numba.sparse import sparse_product_into
from svm_xp.backends.numba.vectors import BIT_NANOSECONDS

__all__ = [
    "BIT_NANOSECONDS",
    "COLUMNS",
    "LANES",
    "LazyRows",
    "Rows",
    "add_kernel_sums",
    "add_weighted_rows",
    "bit_products_into",
    "distances_into",
    "exp_in_place",
    "integer_products_into",
    "list_products_above",
    "power_in_place",
    "smo",
    "sparse_product_into",
    "submatrix_into",
    "tanimoto_in_place",
]
