"""Frames whose rows or columns are not those of the table in the file."""

import re

import numpy as np
import pandas as pd

from pm_vae._base.validate import quoted
from pm_vae._data.text import Misreading, is_marker, is_number, is_text, is_word

# A title ends within this many rows.
_MOST_TITLE_ROWS = 12
# This many rows are enough to show what the columns hold below a title.
_ROWS_TO_READ = 100
# Each has its name and the count that gives it away. One comma or bar may be part of a label.
_SEPARATORS = {";": ("semicolons", 1), "\t": ("tabs", 1), "|": ("bars", 2), ",": ("commas", 2)}
# What pandas and polars call a column whose header is empty, and Arrow a pandas index.
_NO_NAME = re.compile(r"\s*|Unnamed: \d+(\.\d+)?|_duplicated_\d+|__index_level_\d+__")
_INDEX = re.compile(r"|Unnamed: 0(\.\d+)?|__index_level_\d+__")
_TOTAL = re.compile(r"\s*(grand )?(totals?|sum):?\s*", re.I)


def misread_name(label: object) -> Misreading | None:
    """What a column without a name probably is."""
    if _INDEX.fullmatch(str(label)):
        return Misreading(
            "has no name, like an index of the rows that was saved with the table",
            f"Read the file with index_col=0 in pandas, or use .drop({label!r}) in polars.",
        )
    if _NO_NAME.fullmatch(str(label)):
        return Misreading(
            "has no name, as happens below a title row, or with a separator at each line's end",
            "Skip a title with skiprows= in pandas or skip_rows= in polars, or leave the column "
            "out with usecols= or columns=.",
        )
    return None


def _unsplit(frame: pd.DataFrame) -> str | None:
    label = str(frame.columns[0])
    cells = frame.iloc[:, 0].dropna()
    # With decimal commas, pandas splits at those and takes the first parts for an index.
    lines = ["".join(map(str, [*np.ravel(row), cell])) for row, cell in cells.items()]
    for separator, (name, fewest) in _SEPARATORS.items():
        is_joined = label.count(separator) >= fewest
        if is_joined and any(line.count(separator) >= label.count(separator) for line in lines):
            return (
                f"The table has the one column {label!r}, so its {name} were not split. Read the "
                f"file with sep={separator!r} in pandas or separator={separator!r} in polars."
            )
    return None


def _row_of_words(column: pd.Series) -> int | None:
    """The position of the last word in a column, if that is near the top and numbers follow."""
    cells = {i: str(x) for i, x in enumerate(column) if pd.notna(x) and not is_marker(str(x))}
    others = [i for i, x in cells.items() if not is_number(x)]
    if not others or others[-1] >= min(_MOST_TITLE_ROWS, max(cells)):
        return None
    word = cells[others[-1]]
    return others[-1] if is_word(word) and list(cells.values()).count(word) == 1 else None


def _second_header(frame: pd.DataFrame) -> str | None:
    """The message about a row of names or units that was read as data, if there is one."""
    columns = [column for _, column in frame.items()]
    has_gaps = any(_NO_NAME.fullmatch(str(label)) for label in frame.columns[1:])
    # Below a title with fewer cells than the rows have, pandas takes the surplus for an index.
    if frame.index.nlevels > 1 and not any(frame.index.names):
        surplus = [pd.Series(frame.index.get_level_values(i)) for i in range(frame.index.nlevels)]
        columns = surplus + columns
        has_gaps = True
    rows = [_row_of_words(column) for column in columns if is_text(column)]
    row = max((x for x in rows if x is not None), default=None)
    if row is None or any(not is_text(x) and pd.notna(x.iloc[row]) for x in columns):
        return None
    words = quoted([x.iloc[row] for x in columns if pd.notna(x.iloc[row])], 4)
    if has_gaps:
        return (
            f"The table's columns are called {quoted(frame.columns, 3)}, and row {row} has "
            f"{words}, so a title above the header was read in its place. Read the file with "
            f"header={row + 1} in pandas, or give polars the number of lines above the header as "
            "skip_rows=."
        )
    if row == 0 and rows.count(0) > 1:
        return (
            f"The table's first row has {words} above numbers, like units or a second header. "
            "Read the file with skiprows=[1] in pandas or skip_rows_after_header=1 in polars. If "
            "that row has the columns' names, use skiprows=1 or skip_rows=1."
        )
    return None


def require_layout(frame: pd.DataFrame) -> None:
    """Raise for a frame that was split at the wrong character, or has the wrong header."""
    head = frame.iloc[:_ROWS_TO_READ]
    problem = _unsplit(head) if head.shape[1] == 1 else None
    has_text = any(dtype.kind in "OU" for dtype in head.dtypes)
    if has_text and not problem:
        problem = _second_header(head)
    if problem:
        raise ValueError(problem)


def row_of_totals(frame: pd.DataFrame) -> str | None:
    """The message about a last row that sums the others up, if there is one."""
    if len(frame) < 2 or frame.empty:
        return None
    for cells in (frame.index.to_series(), frame.iloc[:, 0]):
        last = cells.iloc[-1]
        if isinstance(last, str) and _TOTAL.fullmatch(last) and (cells == last).sum() == 1:
            return (
                f"The table's last row is called {last!r}, but counts as data. If it sums the "
                "others up, read the file with skipfooter=1 in pandas, or use .head(-1) in polars."
            )
    return None
