"""The Gram matrix as the solver sees it: an operator that serves blocks and products under a byte budget."""

from svm_xp.gram.factory import make_gram
from svm_xp.gram.index_map import IndexMap
from svm_xp.gram.operator import Gram
from svm_xp.gram.plan import Plan, holds_whole
from svm_xp.gram.source import Source

__all__ = ["Gram", "IndexMap", "Plan", "Source", "holds_whole", "make_gram"]
