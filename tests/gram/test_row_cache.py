"""The directory of cached rows."""

import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st
from numpy.testing import assert_array_equal

from svm_xp.backends import backend_of
from svm_xp.gram import Plan
from svm_xp.gram.row_cache import RowCache

pytestmark = pytest.mark.cpu_only


def new_cache(capacity, at_first_request):
    plan = Plan("cached", 8, cache_rows=capacity, cache_at_first_request=at_first_request)
    return RowCache(backend_of(None), 30, plan, [slice(0, 1)], np.float64)


def fetch(cache, rows):
    """The rows that were hits. A row's content is its number."""
    [table], rows = cache.tables, np.array(rows)
    hits, slots, misses = cache.look_up(rows)
    assert_array_equal(table[slots, 0], rows[hits])
    assert_array_equal(np.sort(np.concatenate([hits, *(run for run, _ in misses)])), np.arange(len(rows)))
    for run, first_slot in misses:
        if first_slot is not None:
            table[first_slot : first_slot + len(run), 0] = rows[run]
    return rows[hits].tolist()


@given(st.integers(0, 2**16), st.integers(1, 30), st.booleans())
def test_each_row_is_found_once_and_a_hit_holds_it(seed, capacity, at_first_request):
    rng, cache = np.random.default_rng(seed), new_cache(capacity, at_first_request)
    for _ in range(30):
        assert len(fetch(cache, rng.permutation(30)[: rng.integers(1, 31)])) <= capacity


def test_a_cheap_row_is_kept_from_its_second_request():
    cache = new_cache(30, at_first_request=False)
    assert [fetch(cache, [4, 7]) for _ in range(3)] == [[], [], [4, 7]]


def test_the_oldest_rows_make_way():
    cache = new_cache(3, at_first_request=True)
    assert [fetch(cache, rows) for rows in ([0, 1], [2, 3], [0, 1, 2, 3])] == [[], [], [1, 2, 3]]
