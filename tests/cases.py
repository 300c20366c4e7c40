"""The cases of a long test, of which continuous integration runs a few."""

import pytest


def sampled(cases, kept):
    """All but those that are kept are marked as exhaustive."""
    assert set(kept) <= set(cases)
    return [pytest.param(x, marks=[] if x in kept else [pytest.mark.exhaustive]) for x in cases]
