"""A NumPy ``.npz`` archive with a JSON header, written atomically."""

import json
import os
from pathlib import Path
from typing import Any, BinaryIO

import numpy as np

from pm_vae import _limits

# JSON values, with arrays among them.
Document = dict[str, Any]


def require_folder(path: Path) -> None:
    if path.is_dir() or not path.parent.is_dir():
        raise ValueError(f"Cannot write to {str(path)!r}. Name a file in a folder that exists.")


def write(path: Path, document: Document) -> None:
    require_folder(path)
    arrays: list[np.ndarray] = []

    # Users' names stay in the header, so that any text will do for one.
    def refer(array: np.ndarray) -> dict[str, int]:
        arrays.append(array)
        return {"$array": len(arrays) - 1}

    text = np.frombuffer(json.dumps(document, default=refer).encode(), np.uint8)
    partial = path.with_name(f"{path.name}.partial")
    try:
        with partial.open("wb") as file:
            np.savez(file, *arrays, header=text, allow_pickle=False)
            file.flush()
            os.fsync(file.fileno())
        partial.replace(path)
    finally:
        partial.unlink(missing_ok=True)


def read(file: BinaryIO) -> tuple[Document, list[np.ndarray]]:
    """The header with its arrays in their places, and all the arrays in order."""
    archive = np.lib.npyio.NpzFile(file, allow_pickle=False)
    assert archive.zip is not None
    claimed = {entry.filename: (entry.file_size // 8,) for entry in archive.zip.infolist()}
    _limits.require_memory(claimed, "", "Its contents")
    # NumPy stops reading where an array claims to end, which may be before the checksum.
    if damaged := archive.zip.testzip():
        raise ValueError(f"{damaged} fails its checksum")
    arrays = [archive[f"arr_{i}"] for i in range(len(archive) - 1)]

    def resolve(value: Document) -> object:
        return arrays[value["$array"]] if isinstance(value.get("$array"), int) else value

    return json.loads(archive["header"].tobytes(), object_hook=resolve), arrays
