from types import SimpleNamespace
from urllib.error import URLError

import numpy as np
import pytest

import pm_vae as pv


@pytest.fixture
def openml(monkeypatch, tmp_path):
    """A stand-in for the download."""
    server = SimpleNamespace(answer=None, asked=[])

    def fetch_openml(name, **options):
        server.asked.append(name)
        return server.answer

    monkeypatch.setattr("sklearn.datasets.fetch_openml", fetch_openml)
    monkeypatch.setenv("PM_VAE_DATA", str(tmp_path))
    return server


def test_digits_are_split_and_span_the_grey_levels():
    images = pv.datasets.digits()
    assert [x.shape for x in images] == [(1437, 8, 8), (1437,), (360, 8, 8), (360,)]
    assert (images.x_train.min(), images.x_train.max()) == (0, 255)


def test_a_file_comes_before_the_network(openml, tmp_path):
    np.savez(tmp_path / "fashion-mnist.npz", **pv.datasets.digits()._asdict())
    np.testing.assert_array_equal(pv.datasets.fashion_mnist().x_test, pv.datasets.digits().x_test)
    assert openml.asked == []


def test_a_file_that_lacks_an_array_is_named(openml, tmp_path):
    np.savez(tmp_path / "mnist.npz", x_train=np.zeros(1))
    with pytest.raises(ValueError, match=r"mnist\.npz lacks.*y_train"):
        pv.datasets.mnist()


def test_a_download_becomes_images(openml):
    openml.answer = np.full((60_002, 784), 255, "uint8"), np.full(60_002, "7", object)
    images = pv.datasets.mnist()
    assert openml.asked == ["mnist_784"]
    assert images.x_train.shape == (60_000, 28, 28) and images.y_test.tolist() == [7, 7]


@pytest.mark.filterwarnings("ignore:A network error")
def test_offline_the_error_says_what_to_do(monkeypatch, tmp_path):
    def urlopen(*args, **kwargs):
        raise URLError("no network")

    # Only the network is replaced, so scikit-learn checks the arguments that it is given.
    monkeypatch.setattr("sklearn.datasets._openml.urlopen", urlopen)
    monkeypatch.setenv("SCIKIT_LEARN_DATA", str(tmp_path))
    monkeypatch.delenv("PM_VAE_DATA", raising=False)
    with pytest.raises(OSError, match=r"mnist\.npz.*PM_VAE_DATA"):
        pv.datasets.mnist()
