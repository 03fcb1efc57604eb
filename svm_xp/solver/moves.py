"""Bring what a round's working sets did to the host, in one read, and combine the moves of several sets."""

from typing import NamedTuple

import numpy as np

from svm_xp.backends import Array, Backend, HostArray, fusable, to_host
from svm_xp.gram.operator import row_dots
from svm_xp.solver.iterate import Iterate, Move, squared_length
from svm_xp.solver.schedule import Shape
from svm_xp.solver.step_lengths import step_lengths
from svm_xp.solver.working_set import WorkingSets


class Report(NamedTuple):
    """A number for each problem. The first three are from before the round."""

    gap: Array
    n_violators: Array
    n_free: Array
    steps: Array
    n_changed: Array
    squared_length: Array


def read_and_combine(
    iterate: Iterate, problems: HostArray, sets: WorkingSets, shape: Shape, beta: Array, steps: Array
) -> tuple[Array, Move, Report, float]:
    """SMO took the sets to `beta`. If they are several of one problem, each goes only as far as its step length.

    Return the sets' new `beta`, the move there, the report, and the share of their gains that the sets keep together.
    """
    backend, gram, views = iterate.backend, iterate.gram, iterate.views[problems]

    def by_set(array: Array) -> Array:
        return backend.xp.reshape(array, (shape.n_sets, shape.size))

    changes, table = _reported(backend, views, gram.noise, sets, beta, steps, with_changes=gram.reads_changes)
    coupling = []
    if shape.n_sets > 1:
        slopes = row_dots(backend, np.arange(shape.n_sets), by_set(changes), by_set(sets.gradient))
        coupling = [slopes, gram.interactions(int(views[0]), by_set(sets.positions), by_set(changes))]
    table, *coupling = backend.read(table, *coupling)

    n_facts, positions = len(Report._fields), sets.positions
    report, middle = Report(*table[:, :n_facts].T), n_facts + beta.shape[1]
    if gram.reads_changes:
        positions, changes = table[:, n_facts:middle].astype(np.int64), table[:, middle:]
    lengths, gain_share = step_lengths(*coupling) if coupling else (None, 1.0)
    if lengths is not None and lengths.min() < 1:
        shortened = _shortened(backend, lengths, *map(by_set, (sets.beta, beta, sets.lower, sets.upper)))
        beta, changes = (backend.xp.reshape(array, (1, -1)) for array in shortened)
        changes = to_host(changes) if gram.reads_changes else changes
    return beta, Move(positions, changes, report.squared_length), report, gain_share


@fusable
def _reported(
    backend: Backend,
    views: HostArray,
    noise: Array,
    sets: WorkingSets,
    beta: Array,
    steps: Array,
    *,
    with_changes: bool,
) -> tuple[Array, Array]:
    """The changes, and one table of all that the host must know: the `Report`, then any positions and changes."""
    xp, changes = backend.xp, beta - sets.beta
    report = Report(
        gap=sets.gap,
        n_violators=sets.n_violators,
        n_free=sets.n_free,
        steps=xp.sum(steps, axis=1, keepdims=True),
        n_changed=xp.count_nonzero(changes, axis=1, keepdims=True),
        squared_length=squared_length(backend, views, noise, sets.positions, changes)[:, None],
    )
    columns = [*report, sets.positions, changes] if with_changes else report
    return changes, xp.concat([xp.astype(column, beta.dtype, copy=False) for column in columns], axis=1)


@fusable
def _shortened(
    backend: Backend, lengths: HostArray, start: Array, end: Array, lower: Array, upper: Array
) -> tuple[Array, Array]:
    """`beta` and its changes, when each set goes only a share of its way. A full step lands exactly."""
    xp, lengths = backend.xp, backend.array(lengths)[:, None]
    beta = xp.where(lengths < 1, xp.minimum(xp.maximum(start + lengths * (end - start), lower), upper), end)
    return beta, beta - start
