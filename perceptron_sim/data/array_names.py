"""Identify the arrays of inputs and labels of the training and test splits by their names."""

import re
from collections.abc import Mapping, Sequence
from typing import NamedTuple

from ..errors import BadInput

# The name patterns of each role and split. If several arrays match, the earlier pattern prevails.
_ROLE_PATTERNS = {
    "x": ("x|images?|inputs?|features", "data"),
    "y": ("y|labels?|targets?",),
}
_SPLIT_PATTERNS = {
    "train": ("train|training", ""),
    "test": ("test|testing", "val|valid|validation"),
}
_IGNORED_TOKEN_PATTERN = re.compile(r"set|orig|[\W_]")  # as in train_set_x_orig
_MAX_LISTED_NAMES = 9  # keeps an error message short


class SplitArrayNames(NamedTuple):
    """The names of the arrays that hold the inputs and the labels of one split."""

    x: str
    y: str | None


def find_splits(array_names: Sequence[str], source: object) -> list[SplitArrayNames]:
    """Return the arrays of the training split and any test split. Errors mention `source`."""
    # If no path matches, the arrays may be inside one group or struct, as in mnist/x_train.
    full_names = {name: name for name in array_names}
    names_in_group = {name: name.split("/", 1)[-1] for name in array_names}
    for text_by_name in (full_names, names_in_group):
        x_train, y_train = _find_split(text_by_name, "train", source)
        x_test, y_test = _find_split(text_by_name, "test", source)
        if x_train or y_train or x_test or y_test:
            break
    is_missing_by_name = {
        "x_train": not x_train,
        "x_test": y_test and not x_test,
        "y_test": y_train and x_test and not y_test,
        "y_train": y_test and not y_train,
    }
    for name, is_missing in is_missing_by_name.items():
        if is_missing:
            listed_names = ", ".join(array_names[:_MAX_LISTED_NAMES]) or "nothing"
            raise BadInput(
                f"{source} has no {name}; it holds {listed_names}. A name must say x, images or "
                "inputs, or else y, labels or targets, and may add train or test"
            )
    return [SplitArrayNames(x, y) for x, y in ((x_train, y_train), (x_test, y_test)) if x]


def _find_split(
    text_by_name: Mapping[str, str], split: str, source: object
) -> tuple[str | None, str | None]:
    """Return the names of the inputs and labels of `split`, which match the same split pattern."""
    for split_pattern in _SPLIT_PATTERNS[split]:
        x = _find_array(text_by_name, "x", split_pattern, f"x_{split}", source)
        y = _find_array(text_by_name, "y", split_pattern, f"y_{split}", source)
        if x or y:
            return x, y
    return None, None


def _find_array(
    text_by_name: Mapping[str, str],
    role: str,
    split_pattern: str,
    canonical_name: str,
    source: object,
) -> str | None:
    """Return the name of the array that matches `role` ("x" or "y") and `split_pattern`, if any.

    Args:
        text_by_name: The text to match, by array name.
        canonical_name: The name that prevails among several matches, such as "x_train".

    Raises:
        BadInput: Several arrays match, and none has `canonical_name`.
    """
    for role_pattern in _ROLE_PATTERNS[role]:
        pattern = re.compile(f"({role_pattern})({split_pattern})|({split_pattern})({role_pattern})")
        matches = [
            name
            for name in text_by_name
            if pattern.fullmatch(_IGNORED_TOKEN_PATTERN.sub("", text_by_name[name].lower()))
        ]
        if canonical_name in matches:
            return canonical_name
        if len(matches) > 1:
            raise BadInput(
                f"{source}: {' and '.join(matches)} could each be {canonical_name}; keep one"
            )
        if matches:
            return matches[0]
    return None
