"""Make `tol` true although most kernel entries are float32.

Each entry of the gradient has an error bar. Rounding errors add up like a random walk, so the
bar is a safety factor times `eps * noise[i] * |noise * movement of beta|`. Before a problem may
stop, every entry whose bar could hide a violation is recomputed in full precision. The errors
found in doing so correct the safety factor, for hardware or data that round worse than modelled.
"""

import numpy as np

from svm_xp.backends import HostArray
from svm_xp.kernels import Gram
from svm_xp.kernels.gram import overflow_error
from svm_xp.solver.optimality import kkt_gap, midpoints, steepest
from svm_xp.solver.state import State

# Multiples of the modelled error: one that is safe as a bar, and what float32 usually makes.
SAFETY, LIKELY_ERROR = 4.0, 0.25
# Bars up to this share of tol are accepted: one at each end of the gap leaves it under 2 * tol.
ACCEPTED_BAR = 0.35
SAMPLED_PROBLEMS, SAMPLED_VARIABLES = 2, 32
# With this many errors seen, they may also lower the safety factor.
ENOUGH_TO_TRUST = 256


def record_changes(state: State, problems: HostArray, positions: HostArray, changes: HostArray, gram: Gram) -> None:
    weighted = changes * gram.noise[gram.layouts.rows_at(state.layouts[problems], positions)]
    state.path[problems] += np.vecdot(weighted, weighted)


def goal(state: State, gram: Gram) -> HostArray:
    """The gap to descend to: `tol`, or sooner the error that the gradient has probably gathered."""
    rate = gram.eps * gram.typical_noise * (SAFETY if gram.is_precise else LIKELY_ERROR)
    return np.maximum(np.maximum(state.tol, SAFETY * state.resolution), rate * np.sqrt(state.path))


class Verifier:
    def __init__(self, state: State, gram: Gram) -> None:
        self.state, self.gram = state, gram
        self.confirmed = self.calibrated = False
        self.worst_error = 0.0  # Ever found, as a multiple of its model: old drift may be as bad, whatever comes later.

    @property
    def safety(self) -> float:
        return SAFETY * max(self.worst_error, 1 / 8 if self.calibrated else 1)

    def verify(self, problems: HostArray, *, recompute: bool) -> None:
        """Settle `state.gap` and `state.worst_gap`."""
        state, gram, n_groups = self.state, self.gram, self.state.duals.n_groups
        if not np.isfinite(state.gradient).all():
            raise overflow_error()
        noise = gram.noise[gram.layouts.rows[state.layouts[problems]]]
        floor = self._account_for_movement(problems, noise)
        sample = np.sort(floor[:, :: 1 + floor.shape[1] // 32])
        state.resolution[problems] = sample[:, sample.shape[1] // 2]
        if recompute and not (self.confirmed or gram.is_precise):
            self._recompute(problems, self._sample(problems, noise), floor)
            self.confirmed = True

        while True:
            ends = state.iterate(problems).ends(n_groups, np)
            slopes = steepest(ends, np)
            state.gap[problems] = kkt_gap(slopes, np)
            bars = self.safety * state.drift[problems]
            wide = bars > np.maximum(ACCEPTED_BAR * state.tol[problems, None], floor)
            if not (recompute and wide.any()):
                break
            suspects = wide & self._could_violate(ends, midpoints(slopes), bars)
            if not suspects.any():
                break
            self._recompute(problems, suspects if self.calibrated else _thinned(suspects), floor)
        state.error[problems] = bars / SAFETY + floor
        bars += floor
        widened = [end + bars for end in ends]
        state.worst_gap[problems] = np.maximum(kkt_gap(steepest(widened, np), np), floor.min(axis=1))

    def _account_for_movement(self, problems: HostArray, noise: HostArray) -> HostArray:
        """Add the drift since the last call. Return the error that recomputing would leave."""
        state, beta = self.state, self.state.beta[problems]
        net = (beta - state.checked_beta[problems]) * noise
        # An entry's error repeats in each small step that adds up to a long move; a sum's does not.
        movement = np.sqrt(np.maximum(np.vecdot(net, net), state.path[problems]))
        # Sums are in full precision, but go class by class, so the changes of one sign pile up before they cancel.
        pile = np.abs(net).sum(axis=1)
        state.drift[problems] += (self.gram.eps * movement + self.gram.backend.eps * pile)[:, None] * noise
        state.checked_beta[problems], state.path[problems] = beta, 0
        weighted = beta * noise
        length = np.sqrt(np.vecdot(weighted, weighted))[:, None]
        return self.gram.backend.eps * (length * noise + np.abs(state.gradient[problems]))

    @staticmethod
    def _could_violate(ends: list[HostArray], middle: HostArray, bars: HostArray) -> HostArray:
        beyond = np.zeros(bars.shape, bool)
        for group, (rising, falling) in enumerate(zip(ends[::2], ends[1::2], strict=True)):
            level = middle[:, group, None]
            beyond |= (rising + bars > level) | (falling + bars > -level)
        return beyond

    def _sample(self, problems: HostArray, noise: HostArray) -> HostArray:
        """In the problems that drifted most: the noisiest variables, and some support vectors."""
        sample = np.zeros(noise.shape, bool)
        for row in np.argsort(-self.state.drift[problems].max(axis=1))[:SAMPLED_PROBLEMS]:
            support = np.flatnonzero(self.state.beta[problems[row]])
            sample[row, support[:: 1 + len(support) // SAMPLED_VARIABLES]] = True
            sample[row, np.argpartition(noise[row], -min(4, noise.shape[1]))[-4:]] = True
        return sample

    def _recompute(self, problems: HostArray, chosen: HostArray, floor: HostArray) -> None:
        state, gram = self.state, self.gram
        involved = chosen.any(axis=1)

        def recompute_layout(layout: int) -> float:
            rows = np.flatnonzero(involved & (state.layouts[problems] == layout))
            positions = np.flatnonzero(chosen[rows].any(axis=0))
            places = np.ix_(problems[rows], positions)
            exact = state.duals.linear[places] - gram.exact_product(layout, state.beta[problems[rows]], positions)
            errors = np.abs(exact - state.gradient[places]) - SAFETY * floor[np.ix_(rows, positions)]
            drift = state.drift[places]
            state.gradient[places], state.drift[places] = exact, 0
            return float(np.max(errors / drift, where=drift > 0, initial=0))

        found = gram.backend.map(recompute_layout, np.unique(state.layouts[problems[involved]]).tolist())
        self.worst_error = max(self.worst_error, *found)
        self.calibrated |= bool(np.count_nonzero(chosen) >= ENOUGH_TO_TRUST)


def _thinned(suspects: HostArray) -> HostArray:
    """Just enough of them to calibrate the bars, which may then clear the rest."""
    positions = np.flatnonzero(suspects.any(axis=0))
    kept = np.zeros(suspects.shape[1], bool)
    kept[positions[:: max(1, len(positions) // ENOUGH_TO_TRUST)]] = True
    return suspects & kept
