"""Telling users that a table was not read as they meant it, and which option mends that.

Every route by which a table comes in asks here. No file is parsed and no cell is changed.
"""

import re
from collections.abc import Collection, Iterable, Mapping

import numpy as np
import pandas as pd

from pm_vae._base.validate import quoted, warn
from pm_vae._data.layout import misread_name, require_layout, row_of_totals
from pm_vae._data.missing_codes import missing_codes
from pm_vae._data.native import as_frame
from pm_vae._data.text import Misreading, blank_labels, is_text, misread_text

# A wide table with one fault throughout gets this many warnings, and then a list of its columns.
_MOST_WARNINGS = 5
_NUMBERS = ("integer", "floating", "mixed-integer-float", "decimal")


def _misread_numbers(label: object, column: pd.Series) -> Misreading | None:
    if pd.api.types.infer_dtype(column) not in _NUMBERS:
        return None
    found = missing_codes(column.dropna().to_numpy("float64"))
    if not found:
        return None
    codes = [f"{x:.12g}" for x in found]
    return Misreading(
        f"has {' and '.join(codes)} apart from its other values, like a code for missing cells",
        f"If so, read it with na_values={{{label!r}: {codes}}} in pandas, or in polars with "
        f"null_values={codes}, which holds for all columns.",
    )


def misreading(label: object, column: pd.Series) -> Misreading | None:
    """What is probably wrong with a column. The cells of a Categorical are meant as they are."""
    found = misread_name(label)
    if found:
        return found
    return misread_text(label, column) if is_text(column) else _misread_numbers(label, column)


def explained(columns: Iterable[tuple[object, pd.Series]]) -> str | None:
    """The first known cause and its fix, for an error about columns that cannot be used."""
    for label, column in columns:
        if isinstance(column.dtype, pd.CategoricalDtype):
            column = column.astype(object)
        found = misreading(label, column)
        if found:
            return found.about(label)
    return None


def explained_names(labels: Iterable[object]) -> str:
    """The text to append to an error about surplus columns, if one of them has no name."""
    for label in labels:
        found = misread_name(label)
        if found:
            return f" {found.about(label)}"
    return ""


def explained_emptiness(label: object) -> str:
    """The text to append to an error about a column with no cells, if its cause is known."""
    if misread_name(label):
        return (
            " A separator at each line's end makes such a column. Leave it out with usecols= in "
            "pandas or columns= in polars."
        )
    return ""


def explained_labels(
    name: str, values: np.ndarray, unknown: np.ndarray, categories: Iterable[object]
) -> str:
    """The text to append to an error about `unknown` labels, if they have a probable cause."""
    column = pd.Series(values.ravel()).infer_objects()
    known = pd.Series(list(categories))
    if not is_text(known):
        found = misreading(name, column)
    elif is_text(pd.Series(unknown)):
        found = blank_labels(pd.concat([known, pd.Series(unknown)]))
    else:
        found = Misreading(
            "holds numbers, but the model's labels are text",
            "Read it with dtype=str in pandas or schema_overrides= in polars.",
        )
    if found is None and is_text(column) and not is_text(known):
        return " The model's labels are no text, so convert these, as with pd.to_numeric."
    return f" {found.about(name)}" if found else ""


def _way_to_keep(label: object, column: pd.Series) -> str:
    if is_text(column) and not misread_name(label):
        return "make it a Categorical"
    start = re.escape(f"The column {str(label)!r}").replace("\\ ", " ")
    return f"call warnings.filterwarnings('ignore', {start!r})"


def warn_of_misreading(
    frame: pd.DataFrame, meant: Collection[object] = (), way_to_keep: str | None = None
) -> None:
    """Warn of each column that looks misread, but for those that are `meant`."""
    misread = []
    for label, column in frame.items():
        found = None if label in meant else misreading(label, column)
        if found:
            misread.append((label, column, found))
    for label, column, found in misread[:_MOST_WARNINGS]:
        reading = "Each value counts as a category" if is_text(column) else "It counts as data"
        way = way_to_keep or _way_to_keep(label, column)
        warn(f"{found.about(label)} {reading} now. If that is meant, {way}.")
    others = [label for label, *_ in misread[_MOST_WARNINGS:]]
    if others:
        warn(f"The columns {quoted(others, 40)} look misread too.")
    totals = row_of_totals(frame)
    if totals:
        warn(totals)


def examine(name: str, values: object) -> None:
    """Warn of what looks misread in a frame or a Series whose text is taken for categories."""
    if isinstance(values, pd.DataFrame):
        require_layout(values)
    frame = as_frame(name, values)
    if frame is not None:
        warn_of_misreading(frame)
        for label, column in frame.items():
            if is_text(column) or isinstance(column.dtype, pd.CategoricalDtype):
                warn_of_spellings(f"The column {str(label)!r}", column.dropna().unique())


def examine_numbers(
    name: str, values: object, categories: object = None, known: object = None
) -> None:
    """Warn of what looks misread among the numbers of a frame or a Series.

    Text and declared `categories` are left to the errors of reading them. A column that looks the
    same in `known`, the model's own data, has had its warning or was said to be meant.
    """
    if isinstance(values, pd.DataFrame):
        require_layout(values)
    frame = as_frame(name, values)
    before = as_frame(name, known)
    if frame is None or not isinstance(categories, Mapping | None):
        return
    old = {} if before is None else dict(before.items())

    def is_settled(label: object, column: pd.Series) -> bool:
        if is_text(column) or (categories or {}).get(str(label)) is not None:
            return True
        return label in old and misreading(label, old[label]) == misreading(label, column)

    warn_of_misreading(frame, {label for label, x in frame.items() if is_settled(label, x)})


def _texts(labels: Iterable[object]) -> pd.Index:
    return pd.Index([str(x) for x in labels if isinstance(x, str)], object).unique()


def _plain(texts: pd.Index) -> pd.Index:
    """The labels without case, spaces or a final point."""
    # Spaces between digits stay, since "1 12" is no spelling of "11 2".
    joined = texts.str.normalize("NFKC").str.replace(r"(?<!\d)\s+|\s+(?!\d)", "", regex=True)
    return joined.str.rstrip(".").str.casefold()


def warn_of_other_spellings(name: str, new: Iterable[object], fitted: Iterable[object]) -> None:
    """Warn of new groups whose labels are fitted ones but for their spelling."""
    texts = _texts(new)
    alike = texts[_plain(texts).isin(_plain(_texts(fitted)))].tolist()
    if alike:
        warn(
            f"{name!r} has {quoted(alike)}, which count as new groups, though the fit had them in "
            "another spelling. If they are the same groups, spell them as there."
        )


def warn_of_spellings(subject: str, labels: Iterable[object], what: str = "categories") -> None:
    """Warn of labels that differ only in case, in spaces or in a final point."""
    texts = _texts(labels)
    alike = texts[_plain(texts).duplicated(False)].tolist()
    if alike:
        warn(
            f"{subject} has {quoted(alike)}, which count as different {what}. If they are "
            "spellings of one, make them the same."
        )


def examine_labels(name: str, labels: pd.Series, what: str) -> None:
    """Warn of labels that name no class or group of their own. Any text may be a label."""
    found = blank_labels(labels) if is_text(labels) else None
    if found:
        warn(
            f"{name!r} {found.cause}. {found.fix} It counts as one of the {what} now. If that is "
            "meant, give it a name."
        )
    warn_of_spellings(repr(name), labels.dropna().unique(), what)
