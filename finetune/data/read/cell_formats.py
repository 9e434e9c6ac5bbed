"""A spreadsheet cell's value as text, as its number format shows it."""

import re
from datetime import date, datetime, time, timedelta
from decimal import ROUND_HALF_UP, Context, Decimal

from finetune.data.types import RowError

Cell = str | RowError  # a cell's error is reported only if its column is used

_UNKNOWN_FORMAT = "A cell's number format is not read. Format it as text, or save the sheet as CSV."
# Splits a number format into quoted text, escapes, padding, [colour] or [$currency], digits and symbols.
_PART = re.compile(r'"[^"]*"|[\\_*].|\[[^\]]*\]|General|[0#?][0#?,]*(?:\.[0#?]*)?|\.[0#?]+|.', re.IGNORECASE)
_EXACT = Context(prec=400, rounding=ROUND_HALF_UP)


class Shown(str):
    """A cell's text, which remembers what the cell held, so that an answered sheet can hold the same."""

    value: object
    number_format: str


def shown(value: object, number_format: str) -> Cell:
    text = _text_of(value, number_format)
    if isinstance(text, str):
        text = Shown(text)
        text.value, text.number_format = value, number_format
    return text


def _text_of(value: object, number_format: str) -> Cell:
    if value is None:
        return ""
    if isinstance(value, bool):
        return str(value).upper()
    if isinstance(value, int | float):
        return _number(value, number_format)
    if isinstance(value, datetime | date | time | timedelta):
        codes = re.sub(r'".*?"|\[.*?\]', "", number_format.lower())
        return iso_form(value, has_time="h" in codes or "s" in codes)
    return str(value).replace("\r\n", "\n")


def iso_form(value: date | time | timedelta, has_time: bool) -> str:
    if isinstance(value, timedelta):
        minutes, seconds = divmod(round(abs(value.total_seconds())), 60)
        sign = "-" if value < timedelta() else ""
        return f"{sign}{minutes // 60:02}:{minutes % 60:02}:{seconds:02}"
    if isinstance(value, datetime) and (not has_time or value.time() == time()):
        return value.date().isoformat()
    if isinstance(value, datetime | time):
        return value.isoformat(timespec="seconds")
    return value.isoformat()


def _number(value: float, number_format: str) -> Cell:
    """Applies a format's padding, decimals, thousands, percent and literal text, with English separators."""
    number = Decimal(f"{value:.15g}")  # a spreadsheet keeps 15 digits, so 0.1 + 0.2 is 0.3
    parts, sign = _section(number_format or "General", number)
    number = abs(number) * 100 ** parts.count("%")
    if re.fullmatch(r"0(\.0+)?E\+00", "".join(parts)):
        mantissa, exponent = f"{number:.{parts[0].count('0') - 1}E}".split("E")
        return f"{sign}{mantissa}E{int(exponent) if number else 0:+03}"

    places = [index for index, part in enumerate(parts) if re.match(r"\.?[0#?]", part)]
    patterns = [parts[index] for index in places]  # a postcode or a telephone number has several
    has_condition = re.search(r"\[[<>=]", number_format)
    is_scaled = any(part.endswith(",") and not part.startswith("\\") for part in parts)
    is_oddly_split = len(places) > 1 and ({"/", "E", "e"} & set(parts) or set("".join(patterns)) - set("0#"))
    if has_condition or is_scaled or is_oddly_split:
        return RowError(_UNKNOWN_FORMAT, f"{value} as {number_format}")

    texts = [_literal(part, number) for part in parts]
    digits = _digits(number, "".join(patterns))
    if places and not digits.strip("0.,"):  # it rounds to zero
        sign = ""
    for index in reversed(places):
        size = len(digits) if index == places[0] else len(parts[index])
        texts[index] = digits[-size:]
        digits = digits[:-size]
    return sign + "".join(texts).strip()


def _section(number_format: str, number: Decimal) -> tuple[list[str], str]:
    """Picks the section of a `positive;negative;zero` format for `number`. Returns its parts and a sign."""
    sections: list[list[str]] = [[]]
    for part in _PART.findall(number_format):
        if part == ";":
            sections.append([])
        else:
            sections[-1].append(part)
    if number < 0 and len(sections) > 1 and sections[1] != ["@"]:
        return sections[1], ""
    if number == 0 and len(sections) > 2:
        return sections[2], ""
    return sections[0], "-" if number < 0 else ""


def _digits(number: Decimal, pattern: str) -> str:
    whole_pattern, point, decimal_pattern = pattern.partition(".")
    rounded = _EXACT.quantize(number, Decimal(1).scaleb(-len(decimal_pattern)))
    whole, _, decimals = f"{rounded:f}".partition(".")
    whole = whole.lstrip("0").zfill(whole_pattern.count("0"))
    if "," in whole_pattern:
        whole = re.sub(r"(?<=\d)(?=(\d{3})+$)", ",", whole)
    return whole + point + decimals.rstrip("0").ljust(decimal_pattern.count("0"), "0")


def _literal(part: str, number: Decimal) -> str:
    if part.lower() in ("general", "@"):
        return f"{number:f}"
    if part.startswith("[$"):
        return part[2:-1].partition("-")[0]
    if part.startswith(("[", "_", "*")):
        return ""
    if part.startswith('"'):
        return part[1:-1]
    return part.removeprefix("\\")
