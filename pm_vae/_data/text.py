"""What a column of text really holds: numbers, dates, or marks for missing cells."""

import re
import unicodedata
from collections import Counter
from collections.abc import Collection
from dataclasses import dataclass
from typing import NamedTuple

import pandas as pd

from pm_vae._base.validate import quoted


@dataclass(frozen=True)
class _Evidence:
    """What it takes for a column of text to count as something other than a category."""

    # Up to this many distinct whole numbers as text are taken for the codes of a category.
    most_codes: int = 22
    # A column is of one sort if this share of its cells is, whatever the others hold.
    share_of_cells: float = 0.8
    # Fewer amounts with a unit, such as "36 months" and "60 months", are the names of classes.
    fewest_amounts: int = 3


_EVIDENCE = _Evidence()

# These are no category's name.
_BLANK = re.compile(r"|\?+|\.+|-+|[–—]|n/?a|n\.a\.?|nan|null|<na>|\\n|#[a-z/0]+[!?]|#n/a", re.I)
# These may be, but beside numbers they stand for a missing one.
_NO_NUMBER = re.compile(
    r"[\W_]+|(?-i:None)|nil|nat|n[./]?d\.?|missing|unknown|unk|refused|dk|don.t know|no answer"
    r"|no data|not (available|applicable|recorded|known|stated)",
    re.I,
)
_PLAIN = re.compile(r"[-+]?([0-9]+\.?[0-9]*|\.[0-9]+)([eE][-+]?[0-9]+)?")
_CODE = re.compile(r"[0-9]+")
# The open or wide classes of a scale: "3+", "<18", "18-24", "5 or more".
_BRACKET = re.compile(r"[<>≤≥].*|.*\d\s*(\+|([-–]|to)\s*\d.*|(or|and) \w+)|(over|under) .*", re.I)

_MONTH = r"(jan|feb|m[aä]r|apr|ma[yi]|jun|jul|aug|sep|o[ck]t|nov|de[cz])[a-z]*\.?"
_DAY = r"\d\d?(st|nd|rd|th|\.)?"
_WEEKDAY = r"((mon|tue|wed|thu|fri|sat|sun)[a-z]*,? +)?"
_CLOCK = r"(\d\d?:[0-5]\d(:[0-5]\d([.,]\d+)?)? ?([ap]\.?m\.?)?|\d\d? ?[ap]\.?m\.?)"
_WHOLE_DATE = re.compile(
    rf"{_WEEKDAY}(\d{{4}}[-/.]\d\d?[-/.]\d\d?|\d\d?[-/.] ?\d\d?[-/.] ?\d{{4}}|\d{{4}}年\d+月\d+日"
    rf"|{_DAY}[-/ ]?{_MONTH}[-/, ]*\d{{4}}|{_MONTH}[-/ ]+{_DAY}[-/, ]+({_CLOCK} )?\d{{4}}"
    rf"|\d{{4}}[-/ ]{_MONTH}[-/ ]\d\d?|\d{{8}}(?=T\d))([ T,:].*)?",
    re.I,
)
# These could also be the names of classes, such as waves, shifts or versions.
_SHORT_DATE = re.compile(
    rf"{_WEEKDAY}(\d\d?[-/.]\d\d?[-/.]\d\d|{_DAY}[-/ ]?{_MONTH}([-/ ]?\d\d)?"
    rf"|{_MONTH}[-/ ]+{_DAY}(,? \d\d)?)([ T,]+{_CLOCK}.*)?"
    rf"|{_MONTH}[-/, ]*\d{{4}}|\d{{4}}[-/](0[1-9]|1[0-2])|(0?[1-9]|1[0-2])/\d{{4}}"
    rf"|(\d+ days?,? )?{_CLOCK} ?(z|utc|gmt|[-+]\d\d:?\d\d)?",
    re.I,
)


class Misreading(NamedTuple):
    """What is the matter with a column, and how to mend it."""

    # It follows the column's name, as in "holds dates".
    cause: str
    fix: str
    # Whether nobody could have meant the column as it is.
    is_certain: bool = False

    def about(self, label: object) -> str:
        return f"The column {str(label)!r} {self.cause}. {self.fix}"


class _Notation(NamedTuple):
    """Something that is written into a number, and the way to take it out."""

    pattern: str
    name: str
    fix: str


def _by_hand(what: str, pandas: str, polars: str) -> str:
    return (
        f"{what} with converters= in pandas' reader, or afterwards with {pandas} in pandas or "
        f"{polars} in polars, and convert the rest with pd.to_numeric or .cast(pl.Float64)."
    )


def _removal(what: str, pattern: str) -> str:
    return _by_hand(
        f"Remove {what}",
        f".str.replace(r'{pattern}', '', regex=True)",
        f".str.replace_all(r'{pattern}', '')",
    )


_MONEY = r"(?:[A-Z]{0,2}[$¢£¥€₹₩₽₺₪]|USD|EUR|GBP|CHF|JPY|CAD|AUD|INR|CNY|kr\.?|zł)"
_UNIT = re.compile(r"(?<=\d)(\s+[^\W\d][\w/²³.]*|\s*([kmµc]?[gmlL]|lbs?|min|°[CF]?|℃|[kKM]))$")
_WITHOUT_UNIT = _removal("the unit", "[^0-9]+$")
_SIGNS = (
    _Notation(r"\s*[%‰]$", "percent signs", _removal("the sign", "[% ]")),
    _Notation(
        rf"{_MONEY}\s*(?=[-−(]?[\d.])|(?<=\d)\s*{_MONEY}",
        "a currency",
        _removal("the currency", "[^-0-9.,]"),
    ),
    _Notation(
        r"^[−–](?=[\d.])|(?<=\d)-$|^\((?=[\d.,\s]+\)$)|(?<=\d)\)$",
        "minus signs or brackets that readers do not know",
        _by_hand("Put a leading '-' in their place", ".str.replace", ".str.replace"),
    ),
)
_THOUSANDS_COMMAS = _Notation(
    r"[-+]?[1-9]\d{0,2}(,\d\d)*(,\d{3})+(\.\d*)?",
    "commas between thousands",
    "Read it with thousands=',' in pandas, or use .str.replace_all(',', '') and .cast(pl.Float64) "
    "in polars.",
)
_DECIMAL_COMMAS = _Notation(
    r"[-+]?\d*,\d+([eE][-+]?\d+)?",
    "decimal commas",
    "Read it with decimal=',' in pandas or decimal_comma=True in polars.",
)
_SEPARATORS = (
    _THOUSANDS_COMMAS,
    _DECIMAL_COMMAS,
    _Notation(
        r"[-+]?[1-9]\d{0,2}((\.\d{3})+,\d+|(\.\d{3}){2,})",
        "points between thousands",
        "Read it with thousands='.' and decimal=',' in pandas. In polars, use "
        ".str.replace_all('.', '', literal=True), .str.replace(',', '.') and .cast(pl.Float64).",
    ),
    _Notation(
        r"[-+]?[1-9]\d{0,2}([\s'’]\d{3})+([.,]\d+)?",
        "spaces or apostrophes between thousands",
        "Give pandas' reader that character as thousands=, with decimal=',' for a decimal comma. "
        "In polars, use .str.replace_all(r'[^-0-9.,]', '') and .cast(pl.Float64).",
    ),
)
_CONVERT = "Convert it with pd.to_numeric in pandas or .cast(pl.Float64) in polars."


def is_text(column: pd.Series) -> bool:
    """Whether it may hold text. A Categorical is not asked, since its user has declared it."""
    kind = pd.api.types.infer_dtype(column)
    if kind in ("mixed", "mixed-integer"):
        return all(map(pd.api.types.is_hashable, column))
    return kind == "string"


def is_marker(text: str) -> bool:
    """Whether it stands for a missing cell where numbers are expected."""
    return bool(_BLANK.fullmatch(text.strip()) or _NO_NUMBER.fullmatch(text.strip()))


def _bare(text: str) -> tuple[str, list[_Notation]]:
    """The text without the signs around a number, and which those were."""
    found = []
    text = text.strip()
    for sign in _SIGNS:
        text, count = re.subn(sign.pattern, "", text)
        if count:
            found.append(sign)
    return text, found


def _notations(text: str) -> list[_Notation] | None:
    """What sets a number apart from a plain one. None if the text is no number."""
    bare, signs = _bare(text)
    if _PLAIN.fullmatch(bare):
        return signs
    if _PLAIN.fullmatch(unicodedata.normalize("NFKC", bare)):
        fix = _by_hand("Make them plain", ".str.normalize('NFKC')", ".str.normalize('NFKC')")
        return [*signs, _Notation("", "full-width digits", fix)]
    separators = [x for x in _SEPARATORS if re.fullmatch(x.pattern, bare)]
    return signs + separators if separators else None


def is_number(text: str) -> bool:
    """Whether it is a number in any notation."""
    return _notations(text) is not None


def is_word(text: str) -> bool:
    """Whether it could be a column's name or unit, and not one of its numbers or classes."""
    return not (is_number(text) or is_marker(text) or _BRACKET.fullmatch(text.strip()))


def _as_missing(texts: Collection[str]) -> str:
    listed = list(texts)[:8]
    return f"with na_values={listed} in pandas or null_values={listed} in polars"


def _dates(label: object, counts: Counter[str]) -> Misreading | None:
    whole = [x for x in counts if _WHOLE_DATE.fullmatch(x.strip())]
    dates = {*whole, *(x for x in counts if _SHORT_DATE.fullmatch(x.strip()))}
    if sum(counts[x] for x in dates) < _EVIDENCE.share_of_cells * counts.total():
        return None
    return Misreading(
        f"holds dates or times as text, such as {min(dates)!r}",
        f"Drop it, or read it with parse_dates=[{str(label)!r}] in pandas or try_parse_dates=True "
        "in polars and turn it into a number such as an age.",
        is_certain=len(whole) == len(counts),
    )


def _amounts(counts: Counter[str]) -> Misreading | None:
    """Find numbers that are all followed by the same unit."""
    matches = {x: _UNIT.search(x.strip()) for x in counts}
    units = {x: match[0].strip() for x, match in matches.items() if match}
    if len(set(units.values())) != 1 or len(units) < _EVIDENCE.fewest_amounts:
        return None
    if not all(is_number(_UNIT.sub("", x.strip())) for x in counts):
        return None
    return Misreading(f"holds numbers as text, with a unit, as in {min(units)!r}", _WITHOUT_UNIT)


def _are_codes(numbers: Collection[str]) -> bool:
    """Whether numbers could be the names of classes."""
    if not all(map(_CODE.fullmatch, numbers)):
        return False
    return len(numbers) <= _EVIDENCE.most_codes or any(len(x) > 1 and x[0] == "0" for x in numbers)


def _are_slips(others: Counter[str], numbers: Counter[str]) -> bool:
    """Whether the cells that are no numbers are slips in a column of numbers, and not classes."""
    if (
        numbers.total() < _EVIDENCE.share_of_cells * (numbers.total() + others.total())
        or len(numbers) < 2
    ):
        return False
    if not _are_codes([x.strip().removeprefix("-") for x in numbers]):
        return True
    return all(count == 1 and is_word(x) for x, count in others.items())


def _numbers(counts: Counter[str], markers: list[str]) -> Misreading | None:
    readings = {x: _notations(x) for x in counts}
    notations = {x: found for x, found in readings.items() if found is not None}
    numbers = Counter({x: counts[x] for x in notations})
    others = counts - numbers
    if not numbers or (others and not _are_slips(others, numbers)):
        return None
    examples = {notation: x for x, found in notations.items() for notation in found}
    # A number such as 1,234 fits both kinds of comma, and the other cells may settle which it is.
    for one, other in (_THOUSANDS_COMMAS, _DECIMAL_COMMAS), (_DECIMAL_COMMAS, _THOUSANDS_COMMAS):
        if any(one in found and other not in found for found in notations.values()):
            examples.pop(other, None)
            break
    causes = [f"{notation.name}, as in {x!r}" for notation, x in examples.items()]
    fixes = [notation.fix for notation in examples]
    if _THOUSANDS_COMMAS in examples and _DECIMAL_COMMAS in examples:
        causes[-2:] = [f"commas, as in {examples[_DECIMAL_COMMAS]!r}"]
        fixes[-2:] = [f"If they are {x.name}: {x.fix}" for x in _SEPARATORS[:2]]
    if markers:
        causes.append(f"{quoted(markers)} for missing cells")
        fixes.append(f"Read it {_as_missing(markers)}.")
    if others:
        causes.append(f"{quoted(others, 3)} among them")
        fixes.append(f"Correct those cells, or read them as missing {_as_missing(others)}.")
    padded = [x for x in numbers if x != x.strip()]
    if padded and not causes:
        causes.append(f"spaces around them, as in {padded[0]!r}")
        fixes.append(
            "Read it with skipinitialspace=True in pandas, or use .str.strip_chars() and "
            ".cast(pl.Float64) in polars."
        )
    if not causes:
        return None
    cause = f"holds numbers as text, with {', and '.join(causes)}"
    return Misreading(cause, " ".join(fixes), is_certain=len(numbers) > _EVIDENCE.most_codes)


def _plain_numbers(values: Collection[object]) -> Misreading | None:
    """Find numbers that a reader would have taken, but that are text all the same."""
    texts = [x for x in values if isinstance(x, str)]
    if not texts or not all(_PLAIN.fullmatch(str(x)) for x in values):
        return None
    if len(texts) == len(values) and _are_codes(texts):
        return None
    cause = f"holds numbers as text, such as {max(texts, key=len)!r}"
    return Misreading(cause, _CONVERT, is_certain=len(values) > _EVIDENCE.most_codes)


def _twice_written(values: Collection[object]) -> Misreading | None:
    """Find one number in two forms, such as 1.0 and "1"."""
    forms: dict[float, object] = {}
    for value in values:
        if not _PLAIN.fullmatch(str(value).strip()):
            continue
        first = forms.setdefault(float(str(value)), value)
        # Codes such as "01" and "1" may well differ.
        is_code = all(isinstance(x, str) and _CODE.fullmatch(x) for x in (first, value))
        if first is not value and not is_code:
            return Misreading(
                f"holds numbers as text, and writes one as both {first!r} and {value!r}",
                f"{_CONVERT} Give the reader dtype= in pandas or schema_overrides= in polars, so "
                "that all parts of a table get one type.",
            )
    return None


def blank_labels(column: pd.Series) -> Misreading | None:
    """Find marks for missing cells among the labels of classes or groups."""
    labels = [x for x in column.dropna().unique() if isinstance(x, str)]
    meant = set()
    if any("+" in x for x in labels if not _BRACKET.fullmatch(x)):
        meant |= {"-", "--", "---"}
    if any(re.fullmatch("[A-Z]{2}", x) for x in labels if x != "NA"):
        meant.add("NA")  # North America or Namibia
    markers = [x for x in labels if _BLANK.fullmatch(x.strip()) and x not in meant]
    if not markers:
        return None
    return Misreading(
        f"has {quoted(markers)}, which looks like a mark for missing cells",
        f"Read it {_as_missing(markers)}.",
    )


def misread_text(label: object, column: pd.Series) -> Misreading | None:
    """Why a column of text is probably not the category that it seems. None if it may be one."""
    found = column.dropna().astype(object).value_counts(sort=False)
    counts = Counter[str]()
    for value, count in found.items():
        counts[str(value)] += count
    markers = [x for x in counts if is_marker(x)]
    for marker in markers:
        del counts[marker]
    if not counts:
        return blank_labels(column)
    return (
        _dates(label, counts)
        or _numbers(counts, markers)
        or _twice_written(found.index.tolist())
        or _plain_numbers(found.index.tolist())
        or _amounts(counts)
        or blank_labels(column)
    )
