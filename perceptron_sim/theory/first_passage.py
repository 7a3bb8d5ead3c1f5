"""First-passage times of the theory: the α at which its curves first meet a condition."""

import math
from collections.abc import Sequence

import numpy as np

from ..arrays import Array
from ..model.conditions import PassageCondition
from ..model.model import Model
from .evaluation_cache import EvaluationCache
from .solver import solve_model

# The logarithmic grid on which each passage is first bracketed.
_MIN_GRID_ALPHA = 1e-4
_POINTS_PER_DECADE = 50
# A bracket is subdivided into this many points, between which linear interpolation is good to 10⁻⁶.
_REFINEMENT_POINT_COUNT = 32


def find_first_passages(
    model: Model,
    conditions: Sequence[PassageCondition],
    last_alpha: float,
    as_matrices: bool,
    evaluation_cache: EvaluationCache,
) -> Array:
    """Return the first α at which the theory meets each of `conditions`.

    The value is infinite if the condition is not met up to `last_alpha`, and NaN if the theory
    becomes NaN first. `as_matrices` and `evaluation_cache` are passed to `solve_model`.
    """
    decade_count = math.log10(max(last_alpha / _MIN_GRID_ALPHA, 1))
    grid = _MIN_GRID_ALPHA * 10 ** np.arange(0, decade_count, 1 / _POINTS_PER_DECADE)
    stage_alphas = [alpha for alpha in model.stage_alphas if alpha < last_alpha]
    alphas = np.union1d([*stage_alphas, last_alpha], grid)
    alphas, margin_curves = _compute_margins(
        model, conditions, alphas, as_matrices, evaluation_cache
    )
    brackets = [_find_bracket(alphas, margins) for margins in margin_curves]
    subdivisions = [
        np.linspace(low, high, _REFINEMENT_POINT_COUNT)
        for low, high in brackets
        if math.isfinite(low)
    ]
    if not subdivisions:
        return np.array([high for _, high in brackets])
    alphas, margin_curves = _compute_margins(
        model, conditions, np.unique(subdivisions), as_matrices, evaluation_cache
    )
    return np.array(
        [
            _interpolate_crossing(model, alphas, margins, bracket)
            for margins, bracket in zip(margin_curves, brackets, strict=True)
        ]
    )


def _compute_margins(
    model: Model,
    conditions: Sequence[PassageCondition],
    alphas: Array,
    as_matrices: bool,
    evaluation_cache: EvaluationCache,
) -> tuple[Array, list[Array]]:
    """Solve the theory, and compute each condition's margin, which is positive where it is met.

    Returns:
        `alphas`, rounded down to whole steps if the theory may be defined only on those, and the
        margins at these α for each condition.
    """
    if model.is_discrete or model.parameters.spectrum:
        alphas = np.unique([model.floor_to_step(alpha) for alpha in alphas.tolist()])
    theory = solve_model(model, alphas, as_matrices=as_matrices, evaluation_cache=evaluation_cache)
    margin_curves = []
    for condition in conditions:
        values = theory.curves.get(condition.observable, np.full_like(alphas, np.nan)).ravel()
        threshold = condition.evaluate_threshold(model.parameters.n)
        margin_curves.append(condition.compute_margin(values, threshold))
    return alphas, margin_curves


def _find_bracket(alphas: Array, margins: Array) -> tuple[float, float]:
    """Return the two consecutive α between which `margins` first becomes positive.

    Both are NaN if a margin is NaN before that, and infinite if no margin is positive.
    """
    index = int((~(margins <= 0)).argmax())  # of the first margin that is positive or NaN
    if math.isnan(margins[index]):
        return math.nan, math.nan
    if margins[index] <= 0:
        return math.inf, math.inf
    return alphas.item(max(index - 1, 0)), alphas.item(index)


def _interpolate_crossing(
    model: Model, alphas: Array, margins: Array, bracket: tuple[float, float]
) -> float:
    """Return the α within `bracket` at which `margins` crosses 0, by linear interpolation.

    For a discrete model, the result is rounded up to a whole step.
    """
    is_inside = (bracket[0] <= alphas) & (alphas <= bracket[1])
    low, high = _find_bracket(alphas[is_inside], margins[is_inside]) if is_inside.any() else bracket
    # A curve may jump at the start of a stage, so it is not interpolated there.
    if not (low < high < math.inf) or high in model.stage_alphas:
        return min(high, bracket[1])
    crossing = float(np.interp(0, margins[alphas.searchsorted([low, high])], [low, high]))
    return model.ceil_to_step(crossing) if model.is_discrete else crossing
