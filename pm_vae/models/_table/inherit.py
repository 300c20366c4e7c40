"""A table's options under `start=`, at which the earlier fit's weights keep their meaning."""

from collections import Counter
from collections.abc import Hashable, Mapping
from typing import Any

import pandas as pd

from pm_vae._base.types import DataLike
from pm_vae._data.arrow import every_value, opened
from pm_vae.models._rebuild import as_json
from pm_vae.models._table.columns import Column, describe_columns, is_number, name_of, values_of
from pm_vae.models._table.kinds import kinds_in
from pm_vae.models._table.links import Links, links_in
from pm_vae.models._table.start import Start, start_of


def _numbers(old: Column, new: Column) -> Column:
    """The line stays. The range takes in the new values, and the grid is the finer one."""
    if new["is_bounded"]:
        ends = new["range"]
    else:
        pairs = zip((min, max), old["range"], new["range"])
        ends = [None if a is None or b is None else widest(a, b) for widest, a, b in pairs]
    finer = min(old, new, key=lambda x: x["rounding"]["step"])
    kind = new["kind"] if new["is_chosen"] else old["kind"]
    step = new["rounding"]["step"]
    is_signed, has_fractions = (new["range"][0] or 0) < 0, step % 1 or not step
    if (kind in ("positive", "count") and is_signed) or (kind == "count" and has_fractions):
        kind = new["kind"]
    return old | {"kind": kind, "range": ends, "rounding": finer["rounding"]}


def _levels(old: Column, new: Column) -> Column:
    """New levels come after the old ones, or in their place on a scale."""
    before = dict(zip(old["levels"] or (0, 1), old["counts"]))
    now = dict(zip(new["levels"] or (0, 1), new["counts"]))
    added = Counter({level: x for level, x in now.items() if x and not before.get(level)})
    if not added:
        return old
    levels = [*before, *(level for level in now if level not in before)]
    if old["kind"] == "ordered":
        levels = list(now) if before.keys() <= now.keys() else levels
        levels = levels if old["dtype"] == "category" else sorted(levels)  # type: ignore[type-var]
    counts = [before.get(level, 0) + added[level] for level in levels]
    return old | {"levels": levels, "counts": counts}


def _column(old: Column | None, new: Column) -> Column:
    """A column stays as it was, but for what its user or its new values call for."""
    if old is None:
        return new
    if is_number(old) and is_number(new):
        if old["clock"] == new["clock"]:
            return _numbers(old, new)
        return old if old["clock"] and new["clock"] else new
    if new["is_chosen"] and new["kind"] != old["kind"]:
        return new
    # Few rows may look like another kind.
    return old if is_number(old) or is_number(new) or not old["levels"] else _levels(old, new)


def _start(old: Start | None, new: Start) -> Start:
    """Loadings belong to the latents of their own fit, so a new output starts without."""
    if old is None:
        return Start(loadings={}, noise={}, intercepts=new["intercepts"])
    return old | {"intercepts": new["intercepts"] | old["intercepts"]}


def _links(old: Links, new: Links, names: set[str]) -> Links:
    return {
        parent: {
            child: new.get(parent, {}).get(child, {}) | rows
            for child, rows in children.items()
            if child in names
        }
        for parent, children in old.items()
        if parent in names and names & children.keys()
    }


def inherited(old: Mapping[str, Any], new: Mapping[str, Any]) -> dict[str, Any]:
    before = {name_of(column): column for column in old["columns"]}
    # In the old order, so that the observed variables keep their names.
    ordered = sorted(new["columns"], key=lambda x: [*before, name_of(x)].index(name_of(x)))
    columns = {name_of(x): _column(before.get(name_of(x)), x) for x in ordered}
    kept = {
        name
        for name, x in columns.items()
        if name in before and is_number(x) == is_number(before[name])
        if is_number(x) or x["kind"] == before[name]["kind"]
    }
    return dict(new) | {
        "latent": new["latent"] if new["is_latent_chosen"] else old["latent"],
        "columns": list(columns.values()),
        "frame_levels": {name: x["levels"] for name, x in columns.items()},
        "links": _links(old["links"], new["links"], kept),
        "starts": {
            name: _start(old["starts"][name] if name in kept else None, new["starts"][name])
            for name in columns
        },
    }


def with_rows(options: Mapping[str, Any], data: DataLike) -> Mapping[str, Any]:
    """The options with the levels and the ranges of a frame that takes the place of their own."""
    table = every_value(opened(data))
    if not isinstance(table, pd.DataFrame):
        return options
    kinds = {name_of(x): x["kind"] for x in options["columns"]}
    # The order of a Categorical is known already, so it may come as plain text.
    kinds |= {name_of(x): "category" for x in options["columns"] if x["is_ordered"]}
    table = table[[key for key, x in table.items() if str(key) in kinds and x.notna().any()]]
    chosen: dict[Hashable, str] = {key: kinds[str(key)] for key in table}
    found = describe_columns(table, kinds_in(table, chosen), {}, {})
    values = {name_of(x): values_of(x, table[key]) for x, key in zip(found, table)}
    columns = {name_of(x): x for x in [*options["columns"], *found]}
    starts = options["starts"] | {name_of(x): start_of(x) for x in found}
    new = {"columns": list(columns.values()), "links": links_in(found, values), "starts": starts}
    return inherited(options, {**options, **as_json(new)})
