"""`save` and `load` on open files."""

import gzip
import io
from pathlib import Path

import pytest
from numpy.testing import assert_array_equal

import svm_xp
from tests.data import blobs

X, y = blobs(60, 3)


class Stream:
    """It cannot seek, like a pipe or the body of a response."""

    def __init__(self, file):
        self.read, self.write = file.read, file.write


@pytest.mark.parametrize("opener, wrap", [(open, Stream), (open, lambda file: file), (gzip.open, lambda file: file)])
def test_a_model_goes_through_an_open_file(opener, wrap):
    model = svm_xp.SVC().fit(X, y)
    with opener("model", "wb") as file:
        file.write(b"prefix")
        model.save(wrap(file))
        assert not file.closed
    with opener("model", "rb") as file:
        file.read(len(b"prefix"))
        assert_array_equal(svm_xp.load(wrap(file)).decision_function(X), model.decision_function(X))
        assert not file.closed


def test_a_wrong_file_object_says_what_to_give():
    model = svm_xp.SVC().fit(X, y)
    with pytest.raises(TypeError, match=r"StringIO.*'wb'"):
        model.save(io.StringIO())
    with pytest.raises(TypeError, match=r"bytes.*BytesIO"):
        svm_xp.load(b"PK")
    model.save(file := io.BytesIO())
    with pytest.raises(ValueError, match=r"seek\(0\)"):
        svm_xp.load(file)
    Path("cut").write_bytes(file.getvalue()[:-9])
    with open("cut", "rb") as cut, pytest.raises(ValueError, match="cut is truncated"):
        svm_xp.load(cut)
