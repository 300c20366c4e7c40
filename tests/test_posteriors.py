"""`pv.sample` against stored runs of NUTS."""

import pytest

import pm_vae as pv
from benchmarks import gallery, mixed_models, posteriors, stand_in
from tests.cases import sampled

pytestmark = [pytest.mark.slow, pytest.mark.filterwarnings("error::UserWarning")]
REAL = ["toenail", "sleepstudy", "pbcseq", "epil", "theoph", "retinopathy"]


@pytest.mark.parametrize(
    "name",
    sampled(
        [*REAL, "random_walk", "measurement_error", "ordered_mixture"],
        ["toenail", "theoph", "random_walk"],
    ),
)
def test_each_global_mean_and_sd(name, request):
    if name in REAL:
        request.getfixturevalue("real_data")
    idata = pv.sample(model=mixed_models.build(name), random_seed=1, progressbar=False)
    mean, sd = posteriors.errors(name, idata.posterior)
    assert mean < 0.15 and sd < 0.15


@pytest.mark.parametrize(
    ("name", "method"),
    [
        ("centred_schools", "reweighted"),
        ("casks", "sparse"),
        ("zero_sum_schools", "sparse"),
        ("local_level", "sparse"),
        ("lagged_residuals", "sparse"),
        ("league", "moves"),
        ("recapture", "moves"),
        ("volatility", "moves"),
        ("disease_map", "moves"),
    ],
)
def test_every_value_of_a_model_from_the_gallery(name, method, real_data):
    idata = pv.sample(model=gallery.build(name), random_seed=1, progressbar=False)
    mean, sd, tails = stand_in.errors(name, idata.posterior)
    assert mean < 0.15 and sd < 0.15 and tails < 0.25
    assert idata["calibration"].attrs["method"] == method
