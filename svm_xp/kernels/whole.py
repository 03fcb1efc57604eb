"""The Gram operator for problems so small that each is its own working set."""

from svm_xp.backends import Array, HostArray
from svm_xp.kernels.blocks import build_blocks
from svm_xp.kernels.budget import Budget
from svm_xp.kernels.formulas import Kernel
from svm_xp.kernels.gram import Gram
from svm_xp.kernels.points import spans

# Up to these numbers of variables, rounds would cost more than all the entries do. Rounds serve
# many pairs at once, so their overhead counts for less there. Sparse blocks are dear when small.
MAX_VARIABLES, MAX_VARIABLES_IN_MANY_PAIRS, MAX_VARIABLES_UNSTACKED = 1500, 640, 2048


def holds_whole(kernel: Kernel, n_variables: int, n_layouts: int, budget: Budget) -> bool:
    limit = MAX_VARIABLES if n_layouts <= 6 else MAX_VARIABLES_IN_MANY_PAIRS
    # About as many rows as there are features become support vectors, and symmetry halves the whole.
    limit = max(limit, 2 * kernel.stacked_width) if kernel.stacked_width else MAX_VARIABLES_UNSTACKED
    return n_variables <= limit and fits_whole(kernel, n_variables, budget)


def fits_whole(kernel: Kernel, n_variables: int, budget: Budget) -> bool:
    wanted = 8 * n_variables**2
    return n_variables <= kernel.backend.max_block and budget.allow(wanted, 1 / 2) == wanted


class WholeGram(Gram):
    """It holds each segment's own block, which all layouts share, and each layout's cross block."""

    def _set_up(self) -> None:
        layouts, backend = self.layouts, self.backend
        self.working_set_size = self.n_variables
        rows = backend.array(layouts.segment_rows)
        self._own_blocks = self._cross_blocks = build_blocks(self.kernel, self.points, rows, rows)
        if layouts.segments.shape[1] > layouts.copies:
            left, right = (backend.array(layouts.segment_rows[side]) for side in layouts.segments.T)
            self._cross_blocks = build_blocks(self.kernel, self.points, left, right)

    def block(self, layouts: HostArray, positions: Array) -> Array:
        if self.layouts.width == self.n_variables:
            return self._pick(self._own_blocks, layouts)
        width, (first, second, cross) = self.layouts.width, self._quarters(layouts)
        out = self.backend.empty((len(layouts), 2 * width, 2 * width), first.dtype)
        out[:, :width, :width], out[:, :width, width:] = first, cross
        out[:, width:, :width], out[:, width:, width:] = cross.mT, second
        return out

    def product(self, layouts: HostArray, positions: HostArray, changes: HostArray) -> Array:
        backend, xp, width = self.backend, self.backend.xp, self.layouts.width
        changes = backend.array(changes[:, None, :], self.points.dtype)
        if width == self.n_variables:
            return xp.astype(changes[:, 0, :] @ self._own_blocks[0, ...], backend.real, copy=False)

        def multiply(part: slice) -> Array:
            first, second, cross = self._quarters(layouts[part])
            left, right = changes[part, :, :width], changes[part, :, width:]
            return xp.concat([left @ first + right @ cross.mT, left @ cross + right @ second], axis=2)

        products = backend.map(multiply, spans(len(layouts), backend.tile_entries // self.n_variables**2))
        return xp.astype(xp.concat(products)[:, 0, :], backend.real, copy=False)

    def _quarters(self, layouts: HostArray) -> tuple[Array, Array, Array]:
        first, second = (self._pick(self._own_blocks, side) for side in self.layouts.segments[layouts].T)
        return first, second, self._pick(self._cross_blocks, layouts)

    def _pick(self, blocks: Array, chosen: HostArray) -> Array:
        """`blocks[chosen]`, without a copy where they are in a row."""
        first, count = int(chosen[0]), len(chosen)
        in_a_row = count == 1 or chosen.tolist() == list(range(first, first + count))
        return blocks[first : first + count, ...] if in_a_row else self.backend.take(blocks, chosen)
