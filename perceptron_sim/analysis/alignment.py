"""Match each student's units to the teacher's, so that their overlaps can be averaged."""

import json
import logging
from collections.abc import Mapping

import numpy as np
from numpy.typing import NDArray
from scipy.optimize import linear_sum_assignment
from xarray import DataArray, Dataset

from ..arrays import Array, Indices
from ..errors import BadInput
from ..model.activation import Activation
from ..model.activations import ACTIVATIONS
from . import selection
from .stored_theory import get_user_functions

log = logging.getLogger(__name__)

_UNIT_DIMENSIONS = ("unit", "other_unit")
# These observables change sign when a unit's weight vector J is inverted.
_OBSERVABLES_LINEAR_IN_J = ("overlap_teacher", "overlap_student", "r", "d", "bias", "weights")
# The parity of an activation g is tested by comparing g(h) with g(−h) at these fields h.
_PARITY_TEST_FIELDS = np.linspace(0.1, 4, 40)


def align_units(
    dataset: Dataset, functions: Mapping[str, object] = {}, dataset_name: object = "this dataset"
) -> Dataset:
    """Return `dataset` with each student's units reordered, and inverted where g allows it.

    Unit k then matches teacher unit k mod M at the student's last recorded α, as far as that is
    possible without changing the function that the student computes. The means and standard errors
    are recomputed.

    Args:
        functions: User-defined functions by name. The parity of a user-defined activation is known
            only if it is among them, or if this process has simulated it.
        dataset_name: The name of the dataset in error messages.
    """
    dataset = selection.normalize_dataset(dataset)
    if "overlap_teacher" not in dataset and "r" not in dataset:
        raise BadInput(
            "--align requires the per-student dataset overlap_teacher or r, "
            f"which {dataset_name} lacks"
        )
    activations = ACTIVATIONS | get_user_functions(dataset, functions)
    point_dimensions = [str(dimension) for dimension in dataset.examples.dims[:-1]]
    affected_names = [
        str(name)
        for name, curves in dataset.items()
        if "student" in curves.dims and _is_affected_by_alignment(str(name), curves)
    ]
    dataset = dataset.assign({name: dataset[name].copy() for name in affected_names})
    for point_index in selection.iter_indices(dataset, point_dimensions):
        # Integer indexing returns views, so this modifies the copies in `dataset`.
        _align_point(dataset.isel(point_index), affected_names, activations)
    for name in affected_names:
        if f"{name}_mean" in dataset:
            mean, sem = selection.compute_mean_and_sem(dataset[name])
            dataset[f"{name}_mean"], dataset[f"{name}_sem"] = mean, sem
    return dataset


def _is_affected_by_alignment(name: str, curves: DataArray) -> bool:
    """Return whether permuting or inverting units can change the observable `name`."""
    return name in _OBSERVABLES_LINEAR_IN_J or name == "heads" or "unit" in curves.dims


def _align_point(point: Dataset, names: list[str], activations: Mapping[str, object]) -> None:
    """Align the units in the per-student variables `names` of one sweep point, in place."""
    activation_name = selection.get_parameter(point, "activation", "sign").item()
    if activation_name == "argmax":
        raise BadInput("--align has no meaning for an argmax student, whose units are classes")
    parity = _detect_parity(activations.get(activation_name), activation_name)
    overlaps = _compute_final_overlaps(point)
    unit_order, signs = _match_units(
        overlaps, _find_allowed_moves(point, overlaps.shape[1], parity)
    )
    for name in names:
        changes_sign = name in _OBSERVABLES_LINEAR_IN_J or (name == "heads" and parity < 0)
        factors = signs if changes_sign else np.ones_like(signs)
        point[name].values[...] = _permute_units(point[name], unit_order, factors)


def _detect_parity(activation: object, activation_name: str) -> int:
    """Return 1 if the function g of `activation` is even, −1 if it is odd, and 0 otherwise.

    It is also 0 if there is no g: for `sign`, and for a user-defined activation that is unknown.
    """
    if not (isinstance(activation, Activation) and activation.g):
        if activation_name != "sign":
            log.warning(
                "units are matched by order alone; for their signs, give --activation again"
            )
        return 0
    g = activation.g.implementation
    at_positive = [g(field) for field in _PARITY_TEST_FIELDS.tolist()]
    at_negative = [g(-field) for field in _PARITY_TEST_FIELDS.tolist()]
    is_even = np.allclose(at_negative, at_positive)
    is_odd = np.allclose(at_negative, np.negative(at_positive))
    return int(is_even) - int(is_odd)


def _compute_final_overlaps(point: Dataset) -> Array:
    """Return R_km/√Q_kk as [student, unit k, teacher unit m], at each student's last recorded α."""
    if "r" in point:
        overlaps = point.r.values[..., None, None]
    else:
        norms = np.sqrt(np.diagonal(point.overlap_student.values, axis1=-2, axis2=-1))[..., None]
        overlaps = point.overlap_teacher.values / np.where(norms == 0, 1, norms)
    is_recorded = ~np.isnan(overlaps[:, :, 0, 0])
    last_alpha_indices = is_recorded.cumsum(axis=1).argmax(axis=1)
    final_overlaps = overlaps[np.arange(len(overlaps)), last_alpha_indices]
    # If other points of a sweep have more units, this point is padded with NaN.
    pair_exists = ~np.isnan(final_overlaps).all(axis=0)
    unit_exists, teacher_unit_exists = pair_exists.any(axis=1), pair_exists.any(axis=0)
    return np.nan_to_num(final_overlaps[:, unit_exists][:, :, teacher_unit_exists])


def _find_allowed_moves(point: Dataset, unit_count: int, parity: int) -> NDArray[np.bool_]:
    """Return a mask [is inverted, unit, new position] of moves that keep the student's function.

    A learnt second-layer weight (head) moves with its unit, and changes sign when an odd unit is
    inverted. A fixed head belongs to the position, so a unit can move only to a position whose head
    equals its own, times `parity` (see `_detect_parity`) if the unit is inverted.
    """
    is_allowed = np.ones((2, unit_count, unit_count), bool)
    has_learnt_heads = "heads" in point and point.heads.notnull().any()
    if not has_learnt_heads:
        # The parameter is a number, or the text of a list with one number for each unit.
        head = json.loads(str(selection.get_parameter(point, "head", 1.0).item()))
        heads = np.broadcast_to(head, unit_count)
        is_allowed = np.array([sign * heads[:, None] == heads for sign in (1, parity)])
    is_allowed[1] &= parity != 0
    return is_allowed


def _match_units(overlaps: Array, is_allowed: NDArray[np.bool_]) -> tuple[Indices, Array]:
    """Assign units to positions, maximizing each student's summed overlap with the teacher.

    Position k is compared with teacher unit k mod M.

    Args:
        overlaps: The normalized overlaps, as [student, unit, teacher unit].
        is_allowed: The result of `_find_allowed_moves`.

    Returns:
        The unit that moves to each position, and its sign, both as [student, position].
    """
    student_count, unit_count, teacher_count = overlaps.shape
    if (is_allowed == is_allowed[:, :, :1]).all():
        # All positions are equivalent, so a smaller student may match any of the teacher's units.
        is_allowed = is_allowed[:, :, :1].repeat(max(unit_count, teacher_count), axis=2)
    position_overlaps = overlaps[..., np.arange(is_allowed.shape[2]) % max(teacher_count, 1)]
    unit_order = np.zeros((student_count, unit_count), np.intp)
    signs = np.ones((student_count, unit_count))
    for student, matrix in enumerate(position_overlaps):
        scores = np.where(is_allowed, [matrix, -matrix], -np.inf)
        units, positions = linear_sum_assignment(scores.max(axis=0), maximize=True)
        unit_order[student] = units[positions.argsort()]
        is_inverted = scores.argmax(axis=0)[unit_order[student], np.sort(positions)]
        signs[student] = np.where(is_inverted, -1, 1)
    return unit_order, signs


def _permute_units(curves: DataArray, unit_order: Indices, signs: Array) -> Array:
    """Return `curves` ([student, …]) with each unit dimension permuted and multiplied by `signs`.

    `unit_order` and `signs` are [student, position], as `_match_units` returns them.
    """
    values = curves.values.copy()
    unit_axes = [curves.dims.index(name) for name in _UNIT_DIMENSIONS if name in curves.dims]
    if not unit_axes:  # The student has a single unit.
        return np.asarray((values.T * signs[:, 0]).T) if signs.size else values
    students = np.arange(len(unit_order))[:, None]
    for axis in unit_axes:
        # This view is [student, unit, …], without the padding for other points' units.
        by_unit = np.moveaxis(values, axis, 1)[:, : unit_order.shape[1]]
        by_unit[...] = (by_unit[students, unit_order].T * signs.T).T
    return values
