"""`pv.sample` against stored runs of NUTS."""

import pytest

import pm_vae as pv
from benchmarks import mixed_models, posteriors

pytestmark = [pytest.mark.slow, pytest.mark.filterwarnings("error::UserWarning")]
REAL = ["toenail", "sleepstudy", "pbcseq", "epil", "theoph", "retinopathy"]


@pytest.mark.parametrize("name", [*REAL, "random_walk", "measurement_error", "ordered_mixture"])
def test_each_global_mean_and_sd(name, request):
    if name in REAL:
        request.getfixturevalue("real_data")
    idata = pv.sample(model=mixed_models.build(name), random_seed=1, progressbar=False)
    mean, sd = posteriors.errors(name, idata.posterior)
    assert mean < 0.15 and sd < 0.15
