"""Interpret the text of a single cell."""

import io
import math
import re
from collections.abc import Sequence

import pandas

_BOOLEANS = {"true": 1.0, "false": 0.0}
_NUMBER = re.compile(r"[-+]?((\d+\.?\d*|\.\d+)(e[-+]?\d+)?|inf|infinity)", re.IGNORECASE)
# Fortran writes 1.5D+00 in double precision, and omits the letter before three digits: 0.15-100.
_FORTRAN_NUMBER = re.compile(
    r"([-+]?(?:\d+\.\d*|\.\d+|\d+(?=[dq][-+])))(?:[dq]|(?=[-+]\d{3}$))([-+]?\d+)", re.IGNORECASE
)
# The marks of UCI, SAS, SQL dumps and spreadsheets, beyond those that pandas knows.
_PUNCTUATION_MARKS = ("?", "??", "???", ".", "-", "--", "---", "–", "—")
_WORD_MARKS = ("\\N", "NAN", "NaT", "N.A.", "n.a.", "Null", "<missing>", "<undefined>")
_SPREADSHEET_ERRORS = ("#DIV/0!", "#VALUE!", "#REF!", "#NAME?", "#NUM!", "#NULL!")
_EXTRA_MISSING_MARKS = _PUNCTUATION_MARKS + _WORD_MARKS + _SPREADSHEET_ERRORS


def parse_number(text: str, decimal: str = ".") -> float:
    """Return the number in `text`, whose decimal separator is `decimal`, or NaN if it has none."""
    text = text.replace("\N{MINUS SIGN}", "-")
    if decimal != ".":
        text = text.translate(str.maketrans(decimal + ".", "." + decimal))
    if _NUMBER.fullmatch(text):
        return float(text)
    if match := _FORTRAN_NUMBER.fullmatch(text):
        return float("e".join(match.groups()))
    return _BOOLEANS.get(text.lower(), math.nan)


def is_number(text: str, decimal: str = ".") -> bool:
    return not math.isnan(parse_number(text, decimal))


def find_missing_marks(texts: Sequence[str]) -> set[str]:
    """Return those of `texts` that stand for a missing value, such as "", "NA" and "?"."""
    stream = io.StringIO(pandas.Series(texts, dtype=object, name="text").to_csv())
    is_missing = pandas.read_csv(stream, dtype=object, na_values=_EXTRA_MISSING_MARKS).text.isna()
    marks = {text for text, is_mark in zip(texts, is_missing, strict=True) if is_mark}
    # "None" is a common class name, and so is "-" beside "+".
    class_names = {"None", "-"} if "+" in texts else {"None"}
    return marks - class_names
