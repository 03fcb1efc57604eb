"""`exp(-|z_i - z_j|^2 / 2)`, to full precision however far out the points are.

One matrix product gives the exponents, as `z_i @ z_j - |z_i|^2 / 2 - |z_j|^2 / 2`. Its error grows with
`|z|^2`, which matters only for two points that are far from the origin and close to each other. Such
pairs are usually few, be it under a huge gamma or among outliers, and are done again from differences.
"""

import math

from svm_xp.backends import Array, Backend, DType, to_host
from svm_xp.backends.formula import Distance, Formula
from svm_xp.kernels.points import DensePoints, Points
from svm_xp.runtime.spans import spans

# Beyond this |z|^2 a point is far: a product loses most of float32's digits, or four of full precision.
FAR, FAR_IN_FULL_PRECISION = 4e3, 2e4
OVERFLOWING = 1e30
VANISHING_EXPONENT = -600.0
# The most that a product errs, as a share of |z|^2. A float32 one may have been set to round its inputs to
# TF32 or bfloat16, so it is trusted no further than the latter.
PRODUCT_ERROR, ROUGH_PRODUCT_ERROR = 1e-4, 2**-5
FEW_POINTS, FEW_PAIRS = 1 / 8, 1 / 32


def limit_for_products(dtype: DType, backend: Backend) -> float:
    return FAR_IN_FULL_PRECISION if dtype == backend.real else FAR


def gaussian_formula(left: Points, right: Points, backend: Backend) -> Formula:
    # If only one side is far out, its entries are zero however they are rounded.
    nearer, farther = sorted((left.reach, right.reach))
    suits_products = nearer <= limit_for_products(left.dtype, backend) and farther < OVERFLOWING
    return Formula("exp", distance=None if suits_products else Distance.SQUARED)


def fill_and_mend(left: Points, right: Points, out: Array, backend: Backend) -> bool:
    """For far points. False if there are none, or if too many pairs would need mending."""
    nearer, farther = sorted((left.reach, right.reach))
    if not (nearer > FAR and farther < OVERFLOWING):
        return False
    xp, (height, width) = backend.xp, out.shape[-2:]
    norms = -2 * left.offsets[..., None]
    far = norms > FAR
    most_pairs = int(FEW_PAIRS * math.prod(out.shape)) + math.prod(far.shape)
    places = None
    if to_host(xp.mean(xp.astype(far, norms.dtype))) > FEW_POINTS:
        places = _pairs_that_may_not_vanish(left, right, norms, most_pairs, backend)
    if places is None:
        left.products_into(right, out)
        doubtful = out > xp.where(far, VANISHING_EXPONENT - PRODUCT_ERROR * norms, xp.inf)
        backend.apply("exp", out)
        (places,) = xp.nonzero(xp.reshape(doubtful, (-1,)))
        if places.shape[0] > most_pairs:
            return False
    else:
        out[...] = 0.0

    for some in spans(places.shape[0], backend.tile_entries // 4 // left.width):
        rows, columns = places[some] // width, places[some] % width
        entries = -0.5 * left.squared_distances(rows, right, rows // height * width + columns)
        backend.apply("exp", entries)
        out[...] = xp.reshape(backend.put(xp.reshape(out, (-1, width)), rows, columns, entries), out.shape)
    return True


def _pairs_that_may_not_vanish(left: Points, right: Points, norms: Array, most: int, backend: Backend) -> Array | None:
    """Their flat places, or None if there are more than `most`.

    Among far points nearly every entry is zero, and float32 is enough to find the others.
    """
    xp, rough = backend.xp, left.rough()
    other = rough if right is left else right.rough()
    least = xp.astype(VANISHING_EXPONENT - ROUGH_PRODUCT_ERROR * norms, rough.dtype)
    if isinstance(rough, DensePoints) and norms.ndim == 2 and rough.width <= backend.fused_shape[0]:
        return backend.products_above(rough.swapped(), other.array, least, most)
    exponents = backend.empty((*norms.shape[:-1], len(right)), rough.dtype)
    rough.products_into(other, exponents)
    (places,) = xp.nonzero(xp.reshape((exponents > least) | ~xp.isfinite(exponents), (-1,)))
    return places if places.shape[0] <= most else None
