"""Share a job among joblib's workers."""

from collections.abc import Iterator
from concurrent.futures import CancelledError
from typing import Any

import joblib
from joblib.parallel import get_active_backend
from sklearn.utils.parallel import Parallel, delayed

from svm_xp.search.job import Cell, Job, OnCells, Part

MAX_SENDINGS = 3  # Data that is lost so often is probably what kills the workers.


def run_job(job: Job, n_jobs: int | None, on_cells: OnCells) -> list[Cell]:
    """One task for each of joblib's jobs, so that the data travels once to each."""
    shares = job.shares(joblib.effective_n_jobs(n_jobs))
    if len(shares) == 1:
        return job.run(shares[0], on_cells)
    client = getattr(get_active_backend()[0], "client", None)  # Dask's backend has one.
    is_dask = hasattr(client, "scatter")
    cells: list[Cell] = []
    for done in _on_cluster(client, job, shares, n_jobs) if is_dask else _results(job, shares, n_jobs):
        cells += done
        on_cells(done)
    return cells


def _results(job: Any, shares: list[list[Part]], n_jobs: int | None) -> Any:
    as_they_end = get_active_backend()[0].supports_return_generator
    parallel = Parallel(n_jobs, batch_size=1, return_as="generator" if as_they_end else "list")
    return parallel(delayed(_run_share)(job, share) for share in shares)


def _run_share(job: Any, share: list[Part]) -> list[Cell]:
    """On a worker, Dask replaces a future by its job. But with one worker left, joblib makes the call here."""
    return (job if isinstance(job, Job) else job.result()).run(share)


def _on_cluster(client: Any, job: Job, shares: list[list[Part]], n_jobs: int | None) -> Iterator[list[Cell]]:
    """The job goes to the workers ahead of its tasks, which only name it.

    Dask runs a dead worker's task again, but cannot replace data of which that worker had the last copy.
    """
    for n_sendings in range(1, MAX_SENDINGS + 1):
        sent = client.scatter(job, broadcast=True, hash=False)
        try:
            for done in _results(sent, shares, n_jobs):
                shares = shares[1:]
                yield done
            return
        except CancelledError:
            if n_sendings == MAX_SENDINGS:
                raise
        finally:
            sent.cancel()
