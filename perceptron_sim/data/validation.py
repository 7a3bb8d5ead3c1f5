"""Validate the arrays of a split, and convert them to one row and one label per example."""

from typing import NamedTuple

import numpy as np
from numpy.typing import NDArray

from ..arrays import Array
from ..errors import BadInput
from .formats import AnyArray

Labels = Array | NDArray[np.str_]
_NUMERIC_DTYPE_KINDS = "buif"  # NumPy's codes for booleans, integers and floats


class RawSplit(NamedTuple):
    """The training or test examples, before they are flattened and scaled."""

    x: AnyArray  # [example, …]
    y: Labels | None


def validate_inputs(x: AnyArray, description: str) -> AnyArray:
    """Return `x` if it has a row of finite numbers per example. Errors begin with `description`."""
    if x.dtype.kind == "O" and x.ndim == 2:  # a data frame whose columns differ in type
        x = np.array(x.tolist())
    if x.dtype.kind not in _NUMERIC_DTYPE_KINDS or x.ndim < 2 or not x.size:
        raise BadInput(
            f"{description} must be numbers, with a row of one length for each example, "
            f"not {x.dtype} {x.shape}"
        )
    _check_finite(x, description)
    return x


def validate_labels(y: AnyArray, x: AnyArray, description: str) -> Labels:
    """Return `y` as one number or string per row of `x`. One-hot rows become class indices."""
    if y.ndim == 2 and len(y) == len(x) and y.shape[1] > 1:
        return _decode_one_hot(y, description)
    if y.size != len(x) or y.size not in y.shape:
        is_transposed = x.shape[-1] in y.shape or len(x) in y.shape
        hint = "; transpose the arrays, to a row for each example" if is_transposed else ""
        raise BadInput(
            f"{description} has the shape {y.shape}, but there are {len(x)} examples{hint}"
        )
    y = y.ravel()
    if y.dtype.kind in "OS":
        y = _convert_object_labels(y.tolist(), description)
    if y.dtype.kind == "U":
        return y.astype(str)
    if y.dtype.kind not in _NUMERIC_DTYPE_KINDS:
        raise BadInput(f"{description} must be numbers or text, not {y.dtype}")
    _check_finite(y, description)
    return y.astype(float)


def check_splits_compatible(train: RawSplit, test: RawSplit, source: object) -> None:
    """Reject splits that differ in label type or input shape. A flat input needs only the size."""
    shapes = [split.x[0].squeeze().shape for split in (train, test)]
    is_flat = min(map(len, shapes)) < 2
    if train.x[0].size != test.x[0].size or not (is_flat or shapes[0] == shapes[1]):
        sizes = [" × ".join(map(str, shape or [1])) for shape in shapes]
        raise BadInput(
            f"{source}: x_train has {sizes[0]} values per example, but x_test has {sizes[1]}"
        )
    if train.y is not None and test.y is not None and train.y.dtype.kind != test.y.dtype.kind:
        raise BadInput(f"{source}: of y_train and y_test, one is text and the other numbers")


def _check_finite(array: AnyArray, description: str) -> None:
    if array.dtype.kind == "f" and not np.isfinite(array).all():
        example, *index = np.argwhere(~np.isfinite(array))[0].tolist()
        location = f"example {example}, at {index}" if index else f"example {example}"
        raise BadInput(
            f"{description} has a missing value, nan or inf in {location} (counting from 0)"
        )


def _decode_one_hot(y: AnyArray, description: str) -> Array:
    """Return the class index of each row of `y`, or raise BadInput if a row is not one-hot."""
    is_one_hot = ((y == 1).sum(axis=1) == 1) & ((y == 0).sum(axis=1) == y.shape[1] - 1)
    if not is_one_hot.all():
        raise BadInput(
            f"{description} has {y.shape[1]} columns, but example {is_one_hot.argmin()} is not "
            "one-hot; give each example one number as its label"
        )
    return y.argmax(axis=1).astype(float)


def _convert_object_labels(labels: list[object], description: str) -> AnyArray:
    """Return labels that are bytes or Python objects as an array of text, or of numbers."""
    labels = [
        label.decode(errors="replace") if isinstance(label, bytes) else label for label in labels
    ]
    for example, label in enumerate(labels):
        if not np.isscalar(label) or isinstance(label, str) != isinstance(labels[0], str):
            raise BadInput(
                f"{description} must be all numbers or all text, one for each example, "
                f"but example {example} has {str(label)[:40]}"
            )
    return np.array(labels)
