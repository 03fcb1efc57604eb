"""Build the operator that a plan calls for. The `cluster` package registers its own forms of two functions."""

from dataclasses import replace
from functools import singledispatch

import numpy as np

from svm_xp.backends import DType
from svm_xp.gram.cached import CachedGram
from svm_xp.gram.gathered import GatheredGram
from svm_xp.gram.index_map import IndexMap
from svm_xp.gram.matrix import MatrixGram
from svm_xp.gram.operator import Gram
from svm_xp.gram.plan import Plan, fits_whole, gains_from_float32, make_plan
from svm_xp.gram.source import Source
from svm_xp.gram.streamed import StreamedGram
from svm_xp.gram.whole import WholeGram
from svm_xp.kernels import LinearKernel
from svm_xp.kernels.formulas import Embedding
from svm_xp.kernels.rounded import RoundedPoints
from svm_xp.kernels.rounding import overflow_error
from svm_xp.runtime.budget import Budget

ENTRIES_PER_EMBEDDING = 128  # Checking float32 embeds the rows again, each at the cost of so many entries.
OPERATORS: dict[str, type[Gram]] = {
    "whole": WholeGram,
    "streamed": StreamedGram,
    "cached": CachedGram,
    "matrix": MatrixGram,
    "gathered": GatheredGram,
}


def make_gram(source: Source, index: IndexMap, budget: Budget, *, whole: bool, plan: Plan | None = None) -> Gram:
    """Its entries are float32, or from 16-bit integers, where that is quicker and their range allows."""
    backend = source.kernel.backend
    if backend.host_real == np.float32 and not backend.has_true_float32():
        raise ValueError(
            f"X is on {backend.device}, which has no float64 and is set to round float32 matrix products, so tol "
            "cannot be checked. Switch that rounding (TF32) off, or use device='cpu'."
        )
    # Integers leave the free variables to be checked in float64, and in a small problem those are a large share.
    embedding, _ = embedded(source, quick=wants_quick_entries(source, index, whole=whole), may_round=not whole)
    return _build(
        source, embedding, index, budget, plan or make_plan(source, embedding.points, index, budget, whole=whole)
    )


def wants_quick_entries(source: Source, index: IndexMap, *, whole: bool) -> bool:
    kernel, n_entries = source.kernel, index.n_views * index.width**2
    is_linear_and_tall = not whole and isinstance(kernel, LinearKernel) and kernel.streams_quickly(source.rows)
    repays_its_check = not whole or kernel.backend.gatherer or n_entries > ENTRIES_PER_EMBEDDING * len(source.rows)
    return not is_linear_and_tall and bool(repays_its_check) and gains_from_float32(kernel, n_entries)


def embedded(source: Source, *, quick: bool, may_round: bool) -> tuple[Embedding, DType]:
    """The rows as points, and the type that they were embedded with."""
    backend = source.kernel.backend
    found = source.kernel.quick_embedding(source.X, source.rows, may_round=may_round) if quick else None
    embedding, dtype = found or (source.embed(backend.real), backend.real)
    if not embedding.size.max() < np.finfo(backend.host_real).max ** 0.48:
        raise overflow_error()
    return embedding, dtype


@singledispatch
def in_full_precision(gram: Gram) -> Gram:
    """The same operator without float32. It takes over the budget, so `gram` gives up what it has stored."""
    if gram.is_precise:
        return gram
    gram.free_memory()
    source, embedding = gram.source._replace(skippable_share=0.0), gram.source.embed(gram.backend.real)
    plan = make_plan(source, embedding.points, gram.index, gram.budget, whole=gram.is_whole)
    return _build(source, embedding, gram.index, gram.budget, plan)


def full_matrix_if_due(gram: Gram, n_violators: int) -> Gram:
    """`gram`, or once it seems that most of its expensive rows will be needed, an operator that holds them all.

    Symmetry makes the whole matrix cost half its rows, and it serves the blocks too.
    """
    n_rows = len(gram.points)
    if not (isinstance(gram, CachedGram) and gram.kernel.is_expensive):
        return gram
    if len(gram.index.starts) > 2 or gram.plan.cache_rows < n_rows or n_violators < n_rows / 2:
        return gram
    # At the start all variables violate, which says nothing. And late on, most of the rows are in the cache already.
    if not 0.05 <= gram.requested_share < 0.75:
        return gram
    gram.free_memory()
    plan = replace(gram.plan, operator="matrix", cache_rows=0)
    # With so many support vectors, checking integers would cost more than they save.
    embedding = gram.source.embed(gram.points.dtype) if isinstance(gram.points, RoundedPoints) else gram.embedding
    return _build(gram.source, embedding, gram.index, gram.budget, plan)


@singledispatch
def restricted(gram: Gram, positions: np.ndarray) -> Gram:
    """The operator for some variables of the only view, in what `gram` leaves of the budget."""
    rows = gram.index.rows[0, positions]
    return inner_gram(gram, gram.source.take(rows), gram.embedding.take(rows))


def inner_gram(outer: Gram, source: Source, embedding: Embedding) -> Gram:
    budget, index = outer.budget.less(outer.held_bytes), IndexMap.identity(len(source.rows))
    whole = fits_whole(outer.kernel, len(source.rows), budget)
    plan = make_plan(source, embedding.points, index, budget, whole=whole, outer_rows=len(outer.points))
    return _build(source, embedding, index, budget, plan)


def _build(source: Source, embedding: Embedding, index: IndexMap, budget: Budget, plan: Plan) -> Gram:
    return OPERATORS[plan.operator](source, embedding, index, budget, plan)
