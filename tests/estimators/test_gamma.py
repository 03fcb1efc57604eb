import numpy as np
import pytest

import svm_xp
from tests.data import ESTIMATORS, blobs

pytestmark = pytest.mark.cpu_only


@pytest.mark.parametrize("name", ESTIMATORS)
def test_the_fitted_gamma_is_a_number_that_survives_saving(name, tmp_path):
    X, y = blobs(40)
    model = getattr(svm_xp, name)()
    assert not hasattr(model, "gamma_")
    model.fit(X, y).set_params(gamma=7.0).save(tmp_path / "model.npz")
    np.testing.assert_allclose(model.gamma_, 1 / (X.shape[1] * X.var()))
    assert svm_xp.load(tmp_path / "model.npz").gamma_ == model.gamma_
