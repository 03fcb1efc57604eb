"""Combine the moves of working sets that were solved side by side, each unaware of the others.

Where two sets mend the same error, taking both moves in full overshoots. With a length `t[s]` for each, the objective
gains `t @ slopes - t @ interactions @ t / 2`. Any lengths from 0 to 1 stay feasible, so the best are a tiny QP.
"""

import numpy as np

from svm_xp.backends import HostArray

SWEEPS = 8


def step_lengths(slopes: HostArray, interactions: HostArray) -> tuple[HostArray, float]:
    """The lengths, and their gain as a share of the sum of what each set would gain alone."""
    curvatures = interactions.diagonal()
    lengths = np.where(curvatures > 0, 0.0, 1.0)
    for s in np.tile(np.flatnonzero(curvatures > 0), SWEEPS).tolist():  # Coordinate ascent.
        lengths[s] = min(max(lengths[s] + (slopes[s] - interactions[s] @ lengths) / curvatures[s], 0), 1)
    gain = lengths @ slopes - lengths @ interactions @ lengths / 2
    return lengths, float(gain / (np.sum(slopes - curvatures / 2) or 1.0))
