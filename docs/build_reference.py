"""Write reference.md from the docstrings: ``python docs/build_reference.py``."""

import inspect
import re
from collections.abc import Iterator
from pathlib import Path
from typing import Any

import pm_vae as pv

PAGE = Path(__file__).with_name("reference.md")
PROTOCOLS = (pv.extend.Objective, pv.extend.Guide)


def public(owner: Any = pv, prefix: str = "pv") -> Iterator[tuple[str, Any]]:
    """Every public name with its object: the top level first, and members after their class."""
    if inspect.isclass(owner):
        kinds = (property, classmethod, type(public))
        ours = [base for base in owner.__mro__[::-1] if base.__module__.startswith("pm_vae")]
        if owner not in PROTOCOLS:  # their methods are listed once
            ours = [base for base in ours if not any(issubclass(p, base) for p in PROTOCOLS)]
        members = {n: x for base in ours for n, x in vars(base).items()}.items()
        # Those without a docstring are hooks that PyMC calls.
        names = [n for n, x in members if n[0] != "_" and isinstance(x, kinds) and x.__doc__]
    else:
        names = sorted(owner.__all__, key=lambda name: inspect.ismodule(getattr(owner, name)))
    for name in names:
        item = getattr(owner, name)
        if name != "__version__":
            yield f"{prefix}.{name}", item
        if inspect.ismodule(item) or inspect.isclass(item):
            yield from public(item, f"{prefix}.{name}")


def signature(item: Any) -> str:
    """The parameters without annotations, which differ between versions of Python."""
    # Only pm_vae makes these, and a distribution's own signature is PyMC's.
    made = (pv.AmortizedApproximation, pv.NonFiniteError, pv.extend.Encoder, pv.extend.Terms)
    is_result = item in made
    if not callable(item) or is_result or hasattr(item, "rv_op"):
        return ""
    found = inspect.signature(item).parameters.values()
    bare = [p.replace(annotation=p.empty) for p in found if p.name != "self"]
    return str(inspect.Signature(bare))


def _markdown(docstring: str) -> str:
    opening, *rest = re.split(r"^(\w+)\n-{3,}\n", docstring, flags=re.MULTILINE)
    parts = [opening.strip()]
    for title, body in zip(rest[::2], rest[1::2]):
        if title == "Examples":
            parts.append(f"```pycon\n{body.strip()}\n```")
            continue
        entries = re.findall(r"^(\S.*)((?:\n +.*)*)", body, flags=re.MULTILINE)
        lines = [f"- `{head}` {' '.join(text.split())}".rstrip() for head, text in entries]
        parts += [f"{title}:", "\n".join(lines)]
    return "\n\n".join(parts)


def page() -> str:
    parts = ["# Reference", "Built from the docstrings by `python docs/build_reference.py`."]
    for name, item in public():
        depth = 2 if name.count(".") == 1 else 3
        parts.append(f"{'#' * depth} `{name}`")
        if parameters := signature(item):
            parts.append(f"`{name.rpartition('.')[2]}{parameters}`")
        parts.append(_markdown(inspect.getdoc(item)))
    return "\n\n".join(parts) + "\n"


if __name__ == "__main__":
    PAGE.write_text(page(), encoding="utf-8")
