import matplotlib.pyplot as plt
import numpy as np
import pymc as pm
import pytest
from sklearn.decomposition import PCA
from sklearn.linear_model import LinearRegression

import pm_vae as pv
from tests.truth import fit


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
    sheet = pv.plots.decoded_grid(digits_fit, n=3, limits=(-2, 2)).images[0].get_array()
    np.testing.assert_allclose(sheet[:8, :8], digits_fit.decode({"z": [[-2, 2, 0, 0]]})["obs"][0])


@pytest.mark.parametrize("has_rows", [True, False])
def test_more_than_two_dimensions_are_projected(has_rows, digits_fit, digits, tmp_path):
    digits_fit.save(tmp_path / "fit")
    ax = pv.plots.latent_space(digits_fit if has_rows else pv.load(tmp_path / "fit"), digits.x_test)
    means = digits_fit.encode(digits.x_test)["z_mean"].to_numpy()
    components = PCA(2).fit(digits_fit.encode()["z_mean"].to_numpy() if has_rows else means)
    shown, expected = ax.collections[0].get_offsets(), components.transform(means)
    np.testing.assert_allclose(np.abs(shown), np.abs(expected), atol=1e-4)
    assert f"{components.explained_variance_ratio_[1]:.0%}" in ax.get_ylabel()


def test_the_default_grid_lies_under_the_points_of_the_latent_space(digits_fit):
    points = np.asarray(pv.plots.latent_space(digits_fit).collections[0].get_offsets())
    image = pv.plots.decoded_grid(digits_fit, n=3).images[0]
    left, right, bottom, top = image.get_extent()
    ticks = np.linspace([left, bottom], [right, top], 7)[1::2]
    np.testing.assert_allclose(ticks[::2], np.quantile(points, [0.01, 0.99], axis=0), atol=1e-4)
    means = digits_fit.encode()["z_mean"].to_numpy()
    corner = LinearRegression().fit(points, means).predict([[ticks[0, 0], ticks[2, 1]]])
    expected = digits_fit.decode({"z": corner})["obs"][0]
    np.testing.assert_allclose(image.get_array()[:8, :8], expected, atol=1e-3)


def test_a_fit_without_its_rows_has_a_grid(digits_fit, tmp_path):
    digits_fit.save(tmp_path / "fit")
    image = pv.plots.decoded_grid(pv.load(tmp_path / "fit"), n=3).images[0]
    assert list(image.get_extent()) == [-3, 3, -3, 3]


def test_a_decoder_that_overshoots_leaves_the_data_black_and_white():
    with pm.Model():
        z = pm.Normal("z", shape=(4, 1))
        pm.Normal("obs", z + np.array([-900, 0, 0, 900]), observed=(x := 255.0 * np.eye(4)))
        sheet = pv.plots.reconstructions(fit(0), n=1).images[0].get_array()
    np.testing.assert_array_equal(sheet[:2].ravel(), x[0] / 255)


@pytest.mark.parametrize(("columns", "layout"), [(None, (3, 3)), (4, (2, 4)), (20, (1, 7))])
def test_samples_stand_in_columns(columns, layout, digits_fit):
    sheet = pv.plots.samples(digits_fit, n=7, columns=columns).images[0].get_array()
    assert sheet.shape == tuple(9 * count - 1 for count in layout)


def test_rows_that_are_not_images_are_refused(linear_fit):
    with pytest.raises(ValueError, match="not images"):
        pv.plots.samples(linear_fit)
