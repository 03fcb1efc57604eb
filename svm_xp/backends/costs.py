"""What a backend's operations cost. These prices are modelled, never measured, so that a fit is repeatable."""

from dataclasses import dataclass, replace


@dataclass(frozen=True)
class Costs:
    """Prices are in nanoseconds, for one thread of a CPU or for a whole GPU. A pair is `(fixed, for each)`."""

    entry: tuple[float, float]  # A float32 kernel entry, and each feature of dense rows.
    sparse_entry: tuple[float, float]  # The same, and each non-zero of a sparse row.
    step: tuple[float, float]  # A pair step, and each variable of its working set.
    scan: float  # One float64 in an elementwise pass.
    flop: float  # One operation of a float64 matrix product.
    call: float  # An array call in Python, with its launch.
    wait: float  # A read of the device.
    least_work: float  # Less work does not repay the overhead of float32's check, or of a second thread.
    # Sizes, in variables, that follow from the caches or the blocks of threads.
    set_sizes: tuple[int, int]  # The least and the most in a working set.
    max_block: int  # The most that SMO takes at all.
    max_whole: int  # Up to here, one working set for the whole problem beats rounds.
    max_sets: int  # The most working sets of one problem in a round.
    # Several sets save steps in a row, but change more rows. They are used from this share of skippable entries on.
    skippable_for_sets: float = 0.0
    side_by_side: int = 1  # How many working sets take no longer than one does.
    calls_per_round: int = 150

    def of_entry(self, width: float, *, sparse: bool = False) -> float:
        fixed, each = self.sparse_entry if sparse else self.entry
        return fixed + each * width

    def of_step(self, size: int) -> float:
        return self.step[0] + self.step[1] * size

    @property
    def round(self) -> float:
        """What a round costs beside its arithmetic."""
        return self.calls_per_round * self.call + self.wait


NUMBA = Costs(
    entry=(0.6, 0.0215),
    sparse_entry=(0.8, 0.06),
    step=(100, 0.5),
    scan=1,
    flop=0.03,
    call=2000,
    wait=0,
    least_work=3e5,
    set_sizes=(256, 2016),  # Not 2,048, whose rows collide in the CPU's cache.
    max_block=4096,
    max_whole=2800,
    max_sets=64,
    skippable_for_sets=0.85,
)
# Array calls on any device. Sparse tiles are made dense, and a pair step is about fifty calls.
PORTABLE = Costs(
    entry=(2, 0.0215),
    sparse_entry=(10, 0.2),
    step=(100_000, 0),
    scan=1,
    flop=0.03,
    call=2000,
    wait=0,
    least_work=3e5,
    set_sizes=(256, 1024),
    max_block=1024,
    max_whole=1024,
    max_sets=64,
)
# This package's kernels, reckoned from an H100's data sheet.
CUDA = Costs(
    entry=(0.0008, 0.00005),
    sparse_entry=(0.005, 0.002),
    step=(800, 0),
    scan=0.01,
    flop=0.00005,
    call=10_000,
    wait=20_000,
    least_work=1e3,
    set_sizes=(1024, 1024),
    max_block=1024,
    max_whole=1024,
    max_sets=64,
    side_by_side=128,
    calls_per_round=30,
)
# The same in CuPy's own calls, with entries that pass through memory.
CUPY = replace(CUDA, entry=(0.006, 0.00005), sparse_entry=(0.1, 0.001), step=(500_000, 0), calls_per_round=150)
