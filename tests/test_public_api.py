"""Programs are written against these names and signatures, so a line may be added, never lost."""

import inspect
from pathlib import Path

from docs import build_reference

PINNED = Path(__file__).with_name("public_api.txt")


def test_names_and_signatures_are_as_pinned():
    found = [name + build_reference.signature(item) for name, item in build_reference.public()]
    assert found == PINNED.read_text().splitlines()


def test_every_public_name_has_a_docstring():
    assert [name for name, item in build_reference.public() if not inspect.getdoc(item)] == []


def test_the_reference_is_built_from_the_present_docstrings():
    assert build_reference.PAGE.read_text(encoding="utf-8") == build_reference.page()
