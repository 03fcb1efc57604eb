"""What the Array API lacks, and the primitives that other backends compile."""

import math
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager
from functools import wraps
from itertools import pairwise
from typing import Any, TypeAlias, TypeVar, cast

import array_api_compat as compat
import numpy as np

from svm_xp.backends import costs
from svm_xp.backends.formula import Distance, Gatherer
from svm_xp.backends.portable.smo import Blocks
from svm_xp.backends.portable.smo import smo as portable_smo
from svm_xp.backends.sparse_rows import SparseRows
from svm_xp.runtime import memory
from svm_xp.runtime.spans import spans

Array: TypeAlias = Any  # An array of a backend's library, on its device.
HostArray: TypeAlias = np.ndarray[Any, Any]  # Bookkeeping, always in NumPy.
DType: TypeAlias = Any
Item = TypeVar("Item")
Result = TypeVar("Result")
Function = TypeVar("Function", bound=Callable[..., Any])

CACHED_ENTRIES = 2**16  # Temporaries of this size stay in a CPU's cache.
PROBE_SIZE = 64  # A matrix product this large is sent to tensor cores, where those are allowed.


def to_host(array: Array) -> HostArray:
    """The array in NumPy. Every wait for a device goes through here, or through `Backend.read`."""
    if isinstance(array, (np.ndarray, np.generic)):  # A tuple, since a union would be built at each call.
        return np.asarray(array)
    if compat.is_cupy_array(array):
        return array.get()
    if compat.is_torch_array(array):
        return plain_tensor(array).numpy(force=True)
    default_device = compat.array_namespace(array).__array_namespace_info__().default_device()
    return np.from_dlpack(compat.to_device(array, default_device))


def plain_tensor(tensor: Array) -> Array:
    """A PyTorch tensor without its autograd history, and with floats that NumPy and CuPy lack as float32."""
    tensor = tensor.detach()
    return tensor.float() if str(tensor.dtype).startswith(("torch.bfloat", "torch.float8")) else tensor


def fusable(function: Function) -> Function:
    """Mark array code that a backend may run as one kernel. It is called with the backend first.

    It must treat each row of its arrays apart from the others, and the next argument must have all the rows. It may not
    branch on the positional arguments' values or sizes, only on keyword ones, and may not change a host array.
    """

    @wraps(function)
    def run(backend: "Backend", *arguments: Any, **options: Any) -> Any:
        return backend.run_fusable(function, arguments, options)

    return cast(Function, run)


class Backend:
    """An array library and one of its devices. It holds no state, so calls can share it."""

    costs = costs.PORTABLE
    fused_shape = 0, 0  # The most non-zeros in a row, and the most columns, for `fused_sums`.
    bit_nanoseconds = math.inf  # The modelled cost of each feature in `bit_products_into`.
    gatherer: Gatherer | None = None
    tiles_of_blocks = 1  # The most memory for the blocks that one call of `smo` solves.
    has_own_memory = False  # Whether arrays are in a device's memory, apart from the host's.

    def __init__(self, xp: Any, device: Any) -> None:
        self.xp, self.device = xp, device
        dtypes = xp.__array_namespace_info__().dtypes(device=device)
        self.host_real = np.dtype("float64" if "float64" in dtypes else "float32")
        self.real = dtypes[self.host_real.name]  # The most precise type that the device has.
        self.eps = float(np.finfo(self.host_real).eps)

    # Resources

    @contextmanager
    def running(self, n_threads: int | None) -> Iterator[None]:
        """Hold the device and threads for one call, or with 0 leave threads as they are.

        Overflow is checked for, not warned of.
        """
        with np.errstate(all="ignore"):
            yield

    @property
    def tile_entries(self) -> int:
        """The kernel entries that one thread computes at a time."""
        return 2**20

    @property
    def n_threads(self) -> int:
        return 1

    @property
    def n_own_threads(self) -> int:
        """Those of `n_threads` that a job of `map_jobs` can count on while the other jobs run."""
        return 1

    def map(self, function: Callable[[Item], Result], items: Sequence[Item]) -> list[Result]:
        """Apply `function` to independent items, at the same time where that helps."""
        return [function(item) for item in items]

    def map_jobs(self, function: Callable[[Item], Result], items: Sequence[Item], at_once: int) -> list[Result]:
        """`map` for long items that call `map` themselves, `at_once` at a time: at most `n_threads`."""
        return self.map(function, items)

    def map_in_parts(
        self, function: Callable[[slice], Sequence[Array]], count: int, entries_each: int
    ) -> Sequence[Array]:
        """Apply `function` to `range(count)`, about a tile's worth of work at a time, and join each of its results."""
        worth_sharing = count * entries_each * self.costs.entry[0] > self.costs.least_work
        results = self.map(
            function, spans(count, self.tile_entries // entries_each, self.n_threads if worth_sharing else 1)
        )
        return results[0] if len(results) == 1 else [self.xp.concat(arrays) for arrays in zip(*results, strict=True)]

    def run_fusable(self, function: Callable[..., Any], arguments: Any, options: dict[str, Any]) -> Any:
        return function(self, *arguments, **options)

    def stop_if_abandoned(self) -> None:
        """Called between the tiles of a long item of `map`, to end it if another item has failed."""

    def free_bytes(self) -> int:
        return memory.available_bytes()

    def fair_share(self) -> float:
        """How much of the free memory one call may take when the user names no budget."""
        return 1 / 4

    def largest_share(self) -> float:
        """How much of it the user's own budget may take. A device cannot lend out the pages that go unused."""
        return 1 / 2 if self.has_own_memory else 3 / 4

    def has_true_float32(self) -> bool:
        """Whether float32 matrix products keep all their digits. A setting such as TF32 can end that at any time."""
        ones = self.array(np.full((PROBE_SIZE, PROBE_SIZE), 1 + 2**-16, np.float32), self.xp.float32)
        product = self.empty(ones.shape, ones.dtype)
        self.matmul_into(ones, ones, product)
        return abs(float(to_host(product[0, 0])) / PROBE_SIZE - (1 + 2**-15)) < 2**-18

    # Moving and indexing

    def array(self, values: Array, dtype: DType = None) -> Array:
        """`values`, from any library, on this device. Host floats become `real` by default."""
        xp = self.xp
        if compat.array_namespace(values) is xp and compat.device(values) == self.device:
            return values if dtype is None else xp.astype(values, dtype, copy=False)
        values = to_host(values)
        if dtype is None and values.dtype.kind == "f":
            dtype = self.real
        return xp.asarray(np.array(values, order="C"), dtype=dtype, device=self.device)

    def read(self, *arrays: Array) -> list[HostArray]:
        """The arrays in NumPy, with as few waits as the device allows."""
        return [to_host(array) for array in arrays]

    def empty(self, shape: tuple[int, ...], dtype: DType) -> Array:
        return self.xp.empty(shape, dtype=dtype, device=self.device)

    def zeros(self, shape: tuple[int, ...]) -> Array:
        return self.xp.zeros(shape, dtype=self.real, device=self.device)

    def each_row(self, array: Array) -> Array:
        """A column of row numbers: `pick(array, each_row(array), columns)` takes from every row."""
        return self.xp.arange(array.shape[0], device=self.device)[:, None]

    def take(self, array: Array, rows: Array) -> Array:
        """`array[rows]`, for an index array of any shape, on the host or the device."""
        xp = self.xp
        taken = xp.take(array, xp.reshape(self.array(rows), (-1,)), axis=0)
        return xp.reshape(taken, (*rows.shape, *array.shape[1:]))

    def rows(self, matrix: Array, rows: HostArray) -> Array:
        """`matrix[rows]`, for distinct rows in order. It may be a view."""
        first, last = int(rows[0]), int(rows[-1])
        return matrix[first : last + 1, :] if last - first + 1 == len(rows) else self.take(matrix, rows)

    def with_rows(self, matrix: Array, rows: HostArray, values: Array) -> Array:
        """`put_rows` for rows in order. It may return `values` itself."""
        return values if len(rows) == matrix.shape[0] else self.put_rows(matrix, rows, values)

    def pick(self, matrix: Array, rows: Array, columns: Array) -> Array:
        """`matrix[rows, columns]`, for index arrays that broadcast."""
        return matrix[rows, columns]

    def put(self, matrix: Array, rows: Array, columns: Array, values: Array) -> Array:
        """`matrix` with `[rows, columns] = values`, at distinct places. It may be overwritten."""
        xp = self.xp
        places = rows * matrix.shape[1] + columns
        values = xp.reshape(xp.broadcast_to(values, places.shape), (-1,))
        places = xp.reshape(places, (-1,))
        order = xp.argsort(places)
        everywhere = xp.arange(matrix.shape[0] * matrix.shape[1], device=self.device)
        nearest = order[xp.clip(xp.searchsorted(places[order], everywhere), max=order.shape[0] - 1)]
        merged = xp.where(places[nearest] == everywhere, values[nearest], xp.reshape(matrix, (-1,)))
        return xp.reshape(merged, matrix.shape)

    def put_rows(self, matrix: Array, rows: HostArray, values: Array) -> Array:
        """`matrix` with `[rows] = values`, for distinct rows. It may be overwritten."""
        source = np.arange(matrix.shape[0])
        source[rows] = matrix.shape[0] + np.arange(len(rows))
        return self.take(self.xp.concat([matrix, values]), source)

    def top_k(self, scores: Array, k: int) -> Array:
        """The columns of the `k` largest scores in each row, in any order."""
        return self.xp.argsort(scores, axis=1)[:, -k:]

    def halve_by_place(self, coordinates: Array, parts: Array, stride: int, start: Array) -> Array:
        """Cut each row of `parts`, which names rows of `coordinates`, into two rows across its longest direction.

        That direction is found roughly, by a step of the power method on every `stride`th row, from `start`.
        """
        xp = self.xp
        sample = self.take(coordinates, parts[:, ::stride])
        sample = sample - xp.mean(sample, axis=1, keepdims=True)
        direction = sample.mT @ xp.astype(start[:, None], sample.dtype)
        along = self.take(coordinates, parts) @ (sample.mT @ (sample @ direction))
        order = xp.argsort(along[:, :, 0], axis=1, stable=False)
        return xp.reshape(self.pick(parts, self.each_row(parts), order), (-1, parts.shape[1] // 2))

    def finite_flags(self, matrix: Array) -> Array:
        """Some booleans, which are all true if all the entries are finite."""
        return self.xp.all(self.xp.isfinite(matrix))

    def sparse_rows(self, matrix: Any, offsets: HostArray) -> SparseRows:
        """All the rows of a CSR matrix, which this may reorder within each row."""
        return SparseRows(matrix, offsets, np.arange(matrix.shape[0]))

    def densify(self, matrix: Any, dtype: DType) -> Array:
        """A small SciPy sparse matrix as a dense array on the device."""
        return self.array(matrix.toarray(), dtype)

    def sparse_matrix(self, matrix: Any) -> Any:
        """A SciPy CSR matrix in the sparse type that goes with this library's arrays."""
        return matrix

    # Arithmetic on tiles, each written into an `out` or a `tile` that the caller owns

    def matmul_into(self, left: Array, right: Array, out: Array) -> None:
        out[...] = left @ right

    def product_into(self, left: Array, right: Array, out: Array) -> None:
        """`out = left @ right.mT`, for kernel entries. In float32 it may err by `product_error`."""
        self.matmul_into(left, right.mT, out)

    def product_error(self, width: float) -> float:
        """The error of `product_into` on rows so wide, as a multiple of what plain float32 makes."""
        return 1.0

    def products_above(self, left: Array, right: Array, least: Array, most: int) -> Array | None:
        """The flat places, in any order, where `left @ right.T` is above its row's `least`. None if more than `most`.

        A compiled form makes no tile. Only those have a `fused_shape`.
        """
        (places,) = self.xp.nonzero(self.xp.reshape(left @ right.T > least, (-1,)))
        return places if places.shape[0] <= most else None

    @property
    def integer_lanes(self) -> int:
        """The 32-bit sums over which `integer_products_into` spreads a product, or 0 if floats are as quick."""
        return 0

    def integer_products_into(
        self, left: Array, left_terms: Array, right: Array, right_terms: Array, out: Array
    ) -> None:
        """`left @ right.T` for int16 rows, times both rows' first terms, plus their second ones."""
        xp = self.xp
        products = xp.astype(left, out.dtype) @ xp.astype(right, out.dtype).T
        out[...] = products * (left_terms[:, :1] * right_terms[:, 0]) + (left_terms[:, 1:] + right_terms[:, 1])

    def bit_products_into(
        self, left: HostArray, left_offsets: HostArray, right: HostArray, right_offsets: HostArray, out: Array
    ) -> None:
        """For rows of 64-bit words: how many bits are set in both, plus the rows' offsets."""
        for rows in spans(len(left), CACHED_ENTRIES // right.size):
            shared = np.bitwise_count(left[rows, None] & right).sum(axis=2, dtype=np.int32)
            out[rows, :] = self.array(shared + left_offsets[rows, None] + right_offsets, out.dtype)

    def apply(self, name: str, tile: Array) -> None:
        """Replace each entry by the Array API's elementwise function `name` of it."""
        tile[...] = getattr(self.xp, name)(tile)

    def power(self, tile: Array, degree: int) -> None:
        tile[...] = tile**degree

    def tanimoto(self, tile: Array, left_offsets: Array, right_offsets: Array) -> None:
        """Turn `x @ y + u + v`, for the offsets `-|x|^2 / 2` and `-|y|^2 / 2`, into `x @ y / (|x|^2 + |y|^2 - x @ y)`.

        The least float is added above and below, so that two rows of zeros give 1.
        """
        halves = (
            float(self.xp.finfo(tile.dtype).smallest_normal) - left_offsets[..., None] - right_offsets[..., None, :]
        )
        tile[...] = (halves + tile) / (halves - tile)

    def submatrix_into(self, matrix: Array, rows: HostArray, columns: HostArray, out: Array) -> None:
        out[...] = self.array(self.pick(matrix, self.array(rows[:, None]), self.array(columns[None, :])), out.dtype)

    def add_weighted_rows(self, weights: Array, table: Array, rows: Array, out: Array) -> None:
        """`out += weights @ table[rows]`, where `rows=None` means all of them."""
        for some in spans(weights.shape[1], self.tile_entries // table.shape[1]):  # Chosen rows are copied.
            tile = table[some, :] if rows is None else self.take(table, rows[some])
            out += self.xp.astype(weights[:, some] @ tile, out.dtype)

    def distances_into(self, left: Array, right: Array, distance: Distance, out: Array) -> None:
        """Between each left row and each right one, from the differences themselves."""
        out[...] = 0
        for feature in range(left.shape[1]):
            out += distance.terms(left[:, feature][:, None], right[:, feature], self.xp)

    def sparse_product_into(self, left: SparseRows, right: SparseRows, out: Array) -> None:
        """`out[i, j] = left[i] @ right[j] + left.offsets[i] + right.offsets[j]`."""
        out[...] = self.array(left.own_offsets()[:, None], out.dtype)
        out += self.array(right.own_offsets(), out.dtype)
        for left_part, right_part in left.shared_columns(right, self.tile_entries):
            out += self.densify(left_part, out.dtype) @ self.densify(right_part, out.dtype).T

    def sparse_overlap_into(self, left: SparseRows, right: SparseRows, out: Array) -> None:
        """`sparse_product_into` with `4 x y / (x + y)` in place of each `x y`, for values of at least zero."""
        own, by_column = left.own_matrix(), right.own_matrix().tocsc()
        sums, tiny = left.own_offsets()[:, None] + right.own_offsets(), np.finfo(own.dtype).smallest_normal
        for row, (start, stop) in enumerate(pairwise(own.indptr)):
            met = by_column[:, own.indices[start:stop]]
            x, y = own.data[start:stop].repeat(np.diff(met.indptr)), met.data
            sums[row] += np.bincount(met.indices, y / (x + y + tiny) * (4 * x), sums.shape[1])
        out[...] = self.array(sums, out.dtype)

    def fused_sums(self, targets: Any, sources: Any, weights: Array, degree: int | None, negligible: float) -> Array:
        """`weights @ f(sources @ targets.T)` for packed points, where `f` is the power `degree` or else `exp`.

        A compiled form makes no tile, and may leave out entries under `negligible`. Only those have a `fused_shape`.
        """
        xp, is_sparse = self.xp, isinstance(targets, SparseRows)
        if is_sparse:
            tile = self.empty((len(sources.rows), len(targets.rows)), getattr(xp, targets.offsets.dtype.name))
            self.sparse_product_into(sources, targets, tile)
        else:
            tile = sources[:, :-2] @ targets[:, :-2].T + sources[:, -2:-1] + targets[:, -2]
        self.apply("exp", tile) if degree is None else self.power(tile, degree)
        return self.array(weights, self.real) @ xp.astype(tile, self.real)

    def smo(self, blocks: Blocks) -> tuple[Array, Array]:
        """Run SMO on each block. Return the new `beta` and the number of steps for each."""
        return portable_smo(blocks, self.xp)


class AssigningBackend(Backend):
    """A library with NumPy's indexing and `out=`, which save the portable forms' copies."""

    def take(self, array: Array, rows: Array) -> Array:
        return array[self.array(rows)]

    def put(self, matrix: Array, rows: Array, columns: Array, values: Array) -> Array:
        matrix[rows, columns] = values
        return matrix

    def put_rows(self, matrix: Array, rows: HostArray, values: Array) -> Array:
        matrix[self.array(rows)] = values
        return matrix

    def matmul_into(self, left: Array, right: Array, out: Array) -> None:
        self.xp.matmul(left, right, out=out)

    def apply(self, name: str, tile: Array) -> None:
        getattr(self.xp, name)(tile, out=tile)
