"""One fit across a Dask cluster: the same solver, with a share of the rows on each worker.

The rows are dealt out at random, so each worker's *shard* is a fair sample of the data. A worker keeps its shard's
points, cached kernel rows and part of the gradient. The client keeps a few numbers for each row, such as its label and
`beta`. In a round,

1. each worker selects its share of the working sets, and sends those rows,
2. the client solves the sets' blocks, and
3. each worker gets the rows that changed, and updates its part of the gradient.

Every task is a pure function of earlier results, so if a worker dies, Dask computes what was lost again.
Nothing here imports Dask unless the caller has.
"""
