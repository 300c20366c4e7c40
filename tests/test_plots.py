import matplotlib.pyplot as plt
import numpy as np
import pytest

import pm_vae as pv


@pytest.fixture(autouse=True)
def close_figures():
    yield
    plt.close("all")


@pytest.mark.parametrize("name", pv.plots.__all__)
def test_each_plot_draws_on_the_given_axes(name, digits_fit, digits):
    ax = plt.subplots()[1]
    data = {} if name in ("elbo_trace", "samples") else {"data": digits.x_test[:40]}
    assert getattr(pv.plots, name)(digits_fit, ax=ax, **data) is ax
    assert ax.has_data() and len(plt.get_fignums()) == 1
    ax.figure.canvas.draw()


def test_trace_shows_the_recorded_values(digits_fit):
    lines = pv.plots.elbo_trace(digits_fit, terms=True, window=1).lines
    trace = digits_fit.elbo_trace
    expected = ["elbo", "elbo", "expected_log_likelihood", "kl_z", "validation_elbo"]
    for line, name in zip(lines, expected, strict=True):
        np.testing.assert_allclose(np.abs(line.get_ydata()), np.abs(trace[name]))


def test_labels_stay_text(digits_fit, digits):
    labels = ["$5 to $\\", "_hidden"] * 5
    ax = pv.plots.latent_space(digits_fit, digits.x_test[:10], labels, dims=(0, 3))
    ax.figure.canvas.draw()
    assert [text.get_text() for text in ax.get_legend().get_texts()] == labels[:2]
    means = digits_fit.encode(digits.x_test[:10])["z_mean"]
    np.testing.assert_allclose(ax.collections[0].get_offsets(), means[:, [0, 3]])


def test_grid_puts_the_decoder_where_its_axes_say(digits_fit):
    sheet = pv.plots.decoded_grid(digits_fit, n=3).images[0].get_array()
    np.testing.assert_allclose(sheet[:8, :8], digits_fit.decode({"z": [[-2, 2, 0, 0]]})["obs"][0])


def test_rows_that_are_not_images_are_refused(linear_fit):
    with pytest.raises(ValueError, match="not images"):
        pv.plots.samples(linear_fit)
