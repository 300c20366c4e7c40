"""A NumPy ``.npz`` archive with a JSON header, written atomically."""

import json
import os
import shutil
import uuid
from pathlib import Path
from typing import Any, BinaryIO

import numpy as np

from pm_vae._base import limits

# JSON values, with arrays among them.
Document = dict[str, Any]


def require_folder(path: Path) -> None:
    target = Path(os.path.realpath(path))
    if not target.parent.is_dir() or (target.exists() and not target.is_file()):
        raise ValueError(f"Cannot write to {str(path)!r}. Name a file in a folder that exists.")


def write(path: Path, document: Document, is_locked: bool = False) -> None:
    """Write beside the file, or beside the one that a link names, and then take its place.

    Each writer has a draft of its own. One that holds the file's lock always takes the same name,
    so that it clears away the draft of a run that was killed.
    """
    require_folder(path)
    target = Path(os.path.realpath(path))
    draft = target.with_name(f"{target.name if is_locked else uuid.uuid4().hex}.partial")
    try:
        _replace(target, draft, document)
    except OSError as error:
        raise OSError(error.errno, error.strerror, str(path)) from error


def _replace(target: Path, draft: Path, document: Document) -> None:
    arrays: list[np.ndarray] = []

    # Users' names stay in the header, so that any text will do for one.
    def refer(array: np.ndarray) -> dict[str, int]:
        arrays.append(array)
        return {"$array": len(arrays) - 1}

    text = np.frombuffer(json.dumps(document, default=refer).encode(), np.uint8)
    draft.unlink(missing_ok=True)
    try:
        with draft.open("xb") as file:
            if target.exists():
                # A rename would go over a file that is protected from writing.
                target.open("r+b").close()
                shutil.copymode(target, draft)
            np.savez(file, *arrays, header=text)
            file.flush()
            os.fsync(file.fileno())
        draft.replace(target)
    finally:
        draft.unlink(missing_ok=True)


def read(file: BinaryIO) -> tuple[Document, list[np.ndarray]]:
    """The header with its arrays in their places, and all the arrays in order."""
    archive = np.lib.npyio.NpzFile(file, allow_pickle=False)
    assert archive.zip is not None
    claimed = {entry.filename: (entry.file_size // 8,) for entry in archive.zip.infolist()}
    limits.require_memory(claimed, "", "Its contents")
    # NumPy stops reading where an array claims to end, which may be before the checksum.
    if damaged := archive.zip.testzip():
        raise ValueError(f"{damaged} fails its checksum")
    count = sum(name.startswith("arr_") for name in archive)
    arrays = [archive[f"arr_{i}"] for i in range(count)]

    def resolve(value: Document) -> object:
        return arrays[value["$array"]] if isinstance(value.get("$array"), int) else value

    return json.loads(archive["header"].tobytes(), object_hook=resolve), arrays
