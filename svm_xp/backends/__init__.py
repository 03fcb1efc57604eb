"""What the Array API lacks, and compiled forms of a few hot primitives.

`Backend` defines every primitive in portable code. `select_backend` is the one place that
chooses a faster subclass.
"""

from svm_xp.backends.portable.backend import Array, Backend, DType, HostArray, fusable, to_host
from svm_xp.backends.selection import backend_of, holder_of_queries, is_device_array, select_backend, without_compiler
from svm_xp.backends.sparse_rows import SparseRows

__all__ = [
    "Array",
    "Backend",
    "DType",
    "HostArray",
    "SparseRows",
    "backend_of",
    "fusable",
    "holder_of_queries",
    "is_device_array",
    "select_backend",
    "to_host",
    "without_compiler",
]
