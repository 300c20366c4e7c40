"""A NumPy ``.npz`` archive with a JSON header, written atomically."""

import json
import os
import zipfile
from collections.abc import Mapping
from pathlib import Path
from typing import Any

import numpy as np

from pm_vae._version import __version__

FORMAT_VERSION = 1

Header = dict[str, Any]
Arrays = dict[str, np.ndarray]


def require_folder(path: Path) -> None:
    if path.is_dir() or not path.parent.is_dir():
        raise ValueError(f"Cannot write to {str(path)!r}. Name a file in a folder that exists.")


def write(path: Path, header: Header, arrays: Mapping[str, np.ndarray]) -> None:
    require_folder(path)
    # Users' names stay in the header, so that any text will do for one.
    header = {
        "format": "pm_vae",
        "format_version": FORMAT_VERSION,
        "written_by": __version__,
        "arrays": list(arrays),
        **header,
    }
    text = np.frombuffer(json.dumps(header).encode(), np.uint8)
    partial = path.with_name(f"{path.name}.partial")
    try:
        with partial.open("wb") as file:
            np.savez(file, *arrays.values(), header=text, allow_pickle=False)
            file.flush()
            os.fsync(file.fileno())
        partial.replace(path)
    finally:
        partial.unlink(missing_ok=True)


def read(path: Path) -> tuple[Header, Arrays]:
    with path.open("rb") as file:
        try:
            archive = np.lib.npyio.NpzFile(file, allow_pickle=False)
            header = json.loads(archive["header"].tobytes())
            version = header["format_version"] if header["format"] == "pm_vae" else None
            if not version > FORMAT_VERSION:  # type: ignore[operator]
                return header, {n: archive[f"arr_{i}"] for i, n in enumerate(header["arrays"])}
        except (zipfile.BadZipFile, EOFError, KeyError, OSError, TypeError, ValueError) as error:
            raise ValueError(
                f"{str(path)!r} is not a complete file from approx.save: it is cut short, damaged "
                "or of another kind. Copy it again from where it was saved, or name another file."
            ) from error
    raise ValueError(
        f"{str(path)!r} has format version {version}, but this pm_vae reads up to "
        f"{FORMAT_VERSION}. Upgrade pm_vae."
    )


def section(arrays: Arrays, name: str) -> Arrays:
    """The arrays whose names start with ``name/``, without that."""
    prefix = f"{name}/"
    return {key.removeprefix(prefix): x for key, x in arrays.items() if key.startswith(prefix)}
