"""Fit one curve with a power law, a logarithm or an exponential, and judge whether it is one.

The judgement compares the slopes that are fitted to the first and the second half of the window.
"""

from typing import NamedTuple

import numpy as np

from ..arrays import Array

MIN_FIT_POINTS = 3
# A smaller exponent means a plateau: every power law of the papers falls at least as α^(−1/3).
_MAX_FLAT_EXPONENT = 0.1
# A smaller change between the halves of the window is negligible. It is absolute for an exponent,
# and relative for the slope of the other models.
_SLOPE_DRIFT_TOLERANCE = 0.01
# A small exponent must grow by at least this much for a curve to count as leaving a plateau.
_MIN_ONSET_STEEPENING = 1e-3
# A classifier with a larger error probability is still close to guessing.
_MIN_GUESSING_ERROR = 0.45
# A slope, or a change of slope, is significant beyond this many standard errors.
_SIGNIFICANT_Z_SCORE = 3
# A value within this many standard errors of 0 is too uncertain for a fit of its logarithm.
_MIN_RESOLVED_Z_SCORE = 2
# This percentage of a normal distribution lies within one standard deviation of its mean.
_ONE_SIGMA_PERCENTILE = 68.27

# The fields of a fit's report, by name.
FitResult = dict[str, float | bool | str]


class FitModel(NamedTuple):
    """A function that is a straight line after taking the logarithm of x, of y or of both.

    Attributes:
        title: The model's name with its article, which is also the verdict of a good fit.
        slope_name: The report's name for the slope of the line.
        intercept_name: The report's name for the intercept, or its exponential if `uses_log_y`.
        formula: The function as text, with the placeholder {x}.
    """

    title: str
    slope_name: str
    intercept_name: str
    uses_log_x: bool
    uses_log_y: bool
    formula: str

    def __call__(self, x: Array, slope: float, intercept: float) -> Array:
        """Evaluate the model at `x`. If `uses_log_y`, `intercept` is the prefactor."""
        linear_term = slope * (np.log(x) if self.uses_log_x else x)
        return intercept * np.exp(linear_term) if self.uses_log_y else intercept + linear_term


FIT_MODELS = {
    "power": FitModel(
        "a power law", "exponent", "prefactor", True, True, "prefactor · {x}^exponent"
    ),
    "log": FitModel("a logarithm", "slope", "intercept", True, False, "intercept + slope · ln {x}"),
    "exp": FitModel(
        "an exponential", "slope", "prefactor", False, True, "prefactor · exp(slope · {x})"
    ),
}


class FitData(NamedTuple):
    """The points of one curve, and any bootstrap samples of them as [resample, point]."""

    x: Array
    y: Array
    y_errors: Array
    x_samples: Array | None
    y_samples: Array | None


class _LinearFit(NamedTuple):
    """The coefficients of a fitted line, or their standard errors.

    `early_slope` and `late_slope` are fitted to the halves of the window, and `slope_change` is the
    second minus the first.
    """

    slope: float
    intercept: float
    early_slope: float
    late_slope: float
    slope_change: float


@np.errstate(all="ignore")
def fit_curve(
    model: FitModel, data: FitData, is_against_alpha: bool, is_probability: bool
) -> FitResult:
    """Fit `model` to `data`, and return its coefficients, their standard errors and a verdict.

    If the data cannot be fitted, the coefficients are NaN and the verdict gives the reason.

    Args:
        is_against_alpha: Whether x is α, so that the curve may be entering or leaving a plateau.
        is_probability: Whether y is the error probability of a binary classifier.
    """
    field_names = [
        model.slope_name,
        f"{model.slope_name}_error",
        model.intercept_name,
        f"{model.intercept_name}_error",
        f"early_{model.slope_name}",
        f"late_{model.slope_name}",
        "last_value",
    ]
    # A negative curve is fitted by its absolute value, and gets a negative prefactor.
    sign = np.sign(data.y[-1]) if model.uses_log_y and len(data.y) else 1.0
    if reason := _get_unfittable_reason(model, data.x, sign * data.y):
        return dict.fromkeys(field_names, np.nan) | _make_verdict(reason)
    line, line_errors = _fit_line(model, data)
    intercept, intercept_error = line.intercept, line_errors.intercept
    if model.uses_log_y:
        magnitude = np.exp(line.intercept)
        intercept, intercept_error = sign * magnitude, magnitude * line_errors.intercept
    values = [line.slope, line_errors.slope, intercept, intercept_error]
    values += [line.early_slope, line.late_slope, data.y[-1]]
    fields: FitResult = dict(zip(field_names, values, strict=True))
    if model is FIT_MODELS["power"]:
        return fields | _classify_power_law(
            line, line_errors, data, is_against_alpha, is_probability
        )
    change_threshold = _compute_significance_threshold(line_errors.slope_change)
    if abs(line.slope_change) > _SLOPE_DRIFT_TOLERANCE * abs(line.slope) + change_threshold:
        verdict = f"the slope is still moving, from {line.early_slope:.3g} to {line.late_slope:.3g}"
        return fields | _make_verdict(verdict, still_moving=True)
    return fields | _make_verdict(model.title)


def _make_verdict(
    verdict: str, levelled_off: bool = False, still_moving: bool = False
) -> FitResult:
    """Return the fields of a report that judge the fit."""
    return {"levelled_off": levelled_off, "still_moving": bool(still_moving), "verdict": verdict}


def _get_unfittable_reason(model: FitModel, x: Array, y: Array) -> str | None:
    """Return why `model` cannot be fitted to `x` and `y`, to follow the name of y; or None."""
    if len(y) < MIN_FIT_POINTS:
        return f"has {len(y)} points that have not failed, and a fit requires {MIN_FIT_POINTS}"
    if np.isinf(y).any():
        return "is infinite in the window, where too few students have met the condition"
    if np.isnan(x + y).any():
        return "is NaN in the window"
    if model.uses_log_y and not (y > 0).all():
        return f"reaches 0 in the window, which no {model.title.partition(' ')[2]} does"
    if model.uses_log_x and not (x > 0).all():
        return "has x values ≤ 0, which have no logarithm"
    return None


def _fit_line(model: FitModel, data: FitData) -> tuple[_LinearFit, _LinearFit]:
    """Return the least-squares line on the scales of `model`, and its standard errors.

    Without bootstrap samples, the errors are upper bounds over all correlations between the points.
    """
    weights = _build_least_squares_matrix(_linearize_values(data.x, model.uses_log_x))
    line = _LinearFit(*weights @ _linearize_values(data.y, model.uses_log_y))
    if data.y_samples is None:
        linearized_errors = data.y_errors / np.abs(data.y) if model.uses_log_y else data.y_errors
        return line, _LinearFit(*np.abs(weights) @ linearized_errors)
    if data.x_samples is not None:
        x_samples = _linearize_values(data.x_samples, model.uses_log_x)
        weights = np.array([_build_least_squares_matrix(x) for x in x_samples])
    y_samples = _linearize_values(data.y_samples, model.uses_log_y)
    return line, _estimate_bootstrap_errors((weights @ y_samples[..., None])[..., 0])


def _linearize_values(values: Array, is_logarithmic: bool) -> Array:
    return np.log(np.abs(values)) if is_logarithmic else values


def _estimate_bootstrap_errors(coefficients: Array) -> _LinearFit:
    """Return the standard deviation of each column of `coefficients` [resample, coefficient].

    If only a part of them is finite, a percentile of the distance from the median is used instead.
    """
    if np.isfinite(coefficients).all() or np.isnan(coefficients).all():
        return _LinearFit(*coefficients.std(axis=0, ddof=1))
    distances = np.abs(coefficients - np.nanmedian(coefficients, axis=0))
    distances = np.nan_to_num(distances, nan=np.inf, posinf=np.inf)
    return _LinearFit(*np.percentile(distances, _ONE_SIGMA_PERCENTILE, axis=0, method="higher"))


def _build_least_squares_matrix(x: Array) -> Array:
    """Return the matrix that maps the values y at `x` to the fields of their `_LinearFit`."""
    slope = _compute_slope_weights(x)
    intercept = 1 / len(x) - x.mean() * slope
    # The halves overlap in the middle, so that each has at least two points.
    middle = len(x) // 2
    first_half, second_half = slice(middle + 1), slice(min(middle, len(x) - 2), None)
    early_slope, late_slope = np.zeros((2, len(x)))
    early_slope[first_half] = _compute_slope_weights(x[first_half])
    late_slope[second_half] = _compute_slope_weights(x[second_half])
    return np.vstack([slope, intercept, early_slope, late_slope, late_slope - early_slope])


def _compute_slope_weights(x: Array) -> Array:
    """Return the weights whose dot product with y is the least-squares slope of y against `x`.

    `x` is shifted before it is centred, since a narrow window far from 0 would lose all digits.
    """
    centred = x - x[0]
    centred -= centred.mean()
    return np.asarray(centred / ((centred @ centred) or np.inf))


def _compute_significance_threshold(standard_error: float) -> float:
    """Return the size above which a coefficient is significant; 0 if its error is unknown."""
    return _SIGNIFICANT_Z_SCORE * np.nan_to_num(standard_error)


def _classify_power_law(
    line: _LinearFit,
    line_errors: _LinearFit,
    data: FitData,
    is_against_alpha: bool,
    is_probability: bool,
) -> FitResult:
    """Judge whether `data` is a power law, from how the exponent of `line` changes in the window.

    The alternatives are values too close to 0, a curve that is only leaving its initial plateau,
    one that has reached a final plateau, and an exponent that has not converged. The flags are as
    in `fit_curve`.
    """
    exponent, _, early_exponent, late_exponent, exponent_change = line
    change_threshold = _compute_significance_threshold(line_errors.slope_change)
    late_threshold = _compute_significance_threshold(line_errors.late_slope)
    steepening = abs(late_exponent) - abs(early_exponent)
    is_drifting = abs(exponent_change) > _SLOPE_DRIFT_TOLERANCE + change_threshold
    is_flat = abs(exponent) < _MAX_FLAT_EXPONENT or abs(late_exponent) < _MAX_FLAT_EXPONENT / 2
    has_persistent_slope = (
        abs(late_exponent) > _SLOPE_DRIFT_TOLERANCE + late_threshold
        and steepening > -change_threshold
    )
    is_accelerating = (
        abs(exponent) < 2 * _MAX_FLAT_EXPONENT
        and steepening > change_threshold + _MIN_ONSET_STEEPENING
        and late_exponent * early_exponent > 0
    )
    is_guessing = is_probability and data.y[-1] > _MIN_GUESSING_ERROR
    is_at_onset = is_against_alpha and (
        is_accelerating or (is_flat and (is_guessing or has_persistent_slope))
    )
    verdict, has_levelled_off = "a power law", False
    if (np.abs(data.y) < _MIN_RESOLVED_Z_SCORE * data.y_errors).any():
        verdict = "not resolved: some values are within two errors of 0"
    elif is_at_onset:
        direction = "rise" if late_exponent > 0 and not is_probability else "fall"
        verdict = f"it has hardly begun to {direction}: no power law yet"
    elif is_flat and is_against_alpha:
        verdict, has_levelled_off = f"levelled off near {data.y[-1]:.5g}: no power law", True
    elif is_drifting:
        verdict = (
            f"the exponent is still moving, from {early_exponent:.3g} to {late_exponent:.3g}: "
            "not yet the asymptote"
        )
    return _make_verdict(verdict, has_levelled_off, still_moving=is_drifting or is_at_onset)
