"""The range in which the Gaussian approximation gives the errors on binary inputs.

Inside that range errors are computed from the order parameters, and outside it they are counted.
"""

import math
from functools import lru_cache

import numpy as np

from ..arrays import Array
from ..model.effects import Effect
from ..model.model import Model
from ..model.sign_teacher import SIGN_TARGET
from ..user_code.function import ModelFunction

# The bounds below have been verified against counts for these effects. Anisotropy, which can
# concentrate a field on a few components, and undeclared effects are always counted.
SUPPORTED_EFFECTS = (
    Effect.CLUSTERED_INPUTS
    | Effect.REUSED_EXAMPLES
    | Effect.TEACHER_FIELD_NOISE
    | Effect.TARGET_NOISE
    | Effect.TEACHER_DRIFT
    | Effect.TEACHER_SWITCHES
    | Effect.WEIGHTED_TEACHER_UNITS
    | Effect.EXPLICIT_INITIAL_OVERLAPS
    | Effect.WEIGHTED_STUDENT_UNITS
    | Effect.LEARNT_BIAS
    | Effect.LEARNT_HEAD
    | Effect.WEIGHT_DECAY
    | Effect.NORMALIZATION
    | Effect.BATCHES
    | Effect.LINEAR_AUXILIARY_VECTORS
)
# The largest relative error of the Gaussian approximation that is accepted.
_MAX_RELATIVE_ERROR = 0.006

# Hebb's rule and similar rules converge to J = B + B³/3N. That offset is concentrated in a few
# large components, so its field is not Gaussian. It matters once the student's noise, which falls
# as 1/√α, is nearly as small: from α = N³/_HEBB_OFFSET_DIVISOR on.
_HEBB_OFFSET_DIVISOR = 850
# From this N on, that α exceeds 3·10⁷ and is treated as infinite.
_HEBB_OFFSET_MAX_N = 3000

# The component of clustered binary inputs along the cluster axis C takes discrete values. A step in
# the teacher smooths them only if N(1 − η²), its squared norm orthogonal to C, is at least this.
_MIN_ORTHOGONAL_NORM2 = 20
# Below this variance of a component, clustered binary inputs are too skewed for any bound.
_MIN_COMPONENT_VARIANCE = 0.5

# A sensitivity is N times the relative error of the Gaussian approximation. This one bounds it for
# the built-in activations other than the Hermite polynomials.
_BUILT_IN_SENSITIVITY = 2
# The sensitivity of a loss whose shape cannot be predicted.
_FALLBACK_SENSITIVITY = 20.0
_SENSITIVITY_SAFETY_FACTOR = 1.5
# The standard deviations of a student's field at which its sensitivity is evaluated.
_STUDENT_FIELD_SCALES = (0.5, 1, 2)
# Keeps the weighted averages of an identically zero function finite.
_MIN_LOSS_WEIGHT = 1e-200

# The fields at which an activation is examined.
_FIELD_GRID = np.linspace(-8, 8, 800)
# On that grid, a smooth function's third differences are below this fraction of its second ones.
_MAX_SMOOTH_DIFFERENCE_RATIO = 0.3
# Differences below this are rounding error.
_ROUNDING_TOLERANCE = 1e-12
# Two activations that agree to this relative tolerance are the same function.
_EQUALITY_TOLERANCE = 1e-9


def has_wedge_errors(model: Model) -> bool:
    """Return whether the misclassified inputs of a cluster lie between two hyperplanes.

    That holds for a sign student of a linear target or of cluster labels, as in [95] and [96].
    """
    has_cluster_labels = model.has_labelled_inputs and model.has_unmodified_units
    return model.student.name == "sign" and (model.has_linear_target or has_cluster_labels)


def get_counting_start_alpha(model: Model) -> float:
    """Return the α from which errors are counted rather than computed. It may be 0 or infinite."""
    if model.parameters.inputs == "gaussian" and not model.data:
        return math.inf
    if model.data or not model.has_only_effects(SUPPORTED_EFFECTS):
        return 0.0
    if _has_quadratic_loss(model):  # Such a loss depends only on the fields' first two moments.
        return math.inf
    if _bound_approximation_error(model) > _MAX_RELATIVE_ERROR:
        return 0.0
    n = model.parameters.n
    if n >= _HEBB_OFFSET_MAX_N:
        return math.inf
    return float(f"{n**3 / _HEBB_OFFSET_DIVISOR:.2g}")  # rounded to two significant digits


def describe_error_method(model: Model, last_alpha: float) -> str:
    """Return the result attribute `error_method` of a run that ends at `last_alpha`."""
    start_alpha = get_counting_start_alpha(model)
    if start_alpha > last_alpha:
        return "computed"
    return f"computed, and counted from alpha = {start_alpha:g}" if start_alpha else "counted"


def has_error_gap(model: Model, last_alpha: float) -> bool:
    """Return whether, up to `last_alpha`, ε_g can differ from the theory's at the same overlaps.

    That happens with fresh binary inputs that are clustered or whose errors are counted.
    """
    if model.parameters.inputs != "binary" or model.stores_examples:
        return False
    return model.mixture.is_clustered or get_counting_start_alpha(model) <= last_alpha


def _has_quadratic_loss(model: Model) -> bool:
    """Return whether the loss is a quadratic function of the input."""
    return model.activation.name == "linear" and model.teacher.name in ("linear", "cluster")


def _bound_approximation_error(model: Model) -> float:
    """Return a bound on the relative error of the Gaussian approximation for binary inputs.

    The coefficients are empirical, and the tests verify them against counted errors.
    """
    n, rho, eta = model.parameters.n, model.parameters.rho, abs(model.parameters.eta)
    has_step_teacher = model.teacher is SIGN_TARGET or (
        has_wedge_errors(model) and not model.has_labelled_inputs
    )
    if rho and has_step_teacher and (1 - eta * eta) * n < _MIN_ORTHOGONAL_NORM2:
        return math.inf
    if not has_wedge_errors(model):
        sensitivity = _SENSITIVITY_SAFETY_FACTOR * _estimate_model_sensitivity(model)
        return sensitivity * (1 + rho**2) ** 2 / n
    if not rho:
        return 0.15 / n
    variance = 1 - rho * rho / n
    if variance < _MIN_COMPONENT_VARIANCE:
        return math.inf
    # The standard deviations from the cluster's centre to the teacher's boundary.
    distance = rho * eta / math.sqrt(variance)
    return (0.3 + 0.3 * rho * distance / variance + 0.5 * distance**4) / n


def _estimate_model_sensitivity(model: Model) -> float:
    """Return N times the relative error of the Gaussian approximation, for unclustered inputs."""
    teacher, student = model.teacher.g, model.activation.g
    is_sign_student = model.student.name == "sign"
    has_hermite_unit = any(
        activation.polynomial_coefficients and not activation.closed_form
        for activation in (model.teacher, model.activation)
    )
    sensitivities = [
        _estimate_function_sensitivity(g, scale, is_sign_student)
        for g, scales in ((teacher, (1,)), (student, _STUDENT_FIELD_SCALES))
        if g and (g.is_user_defined or has_hermite_unit)
        for scale in scales
    ]
    # The residual of a close fit to a different function is concentrated in the tails, like a
    # Hermite polynomial of high degree.
    fits_different_function = (
        student
        and (sensitivities or model.parameters.units > 1)
        and not _are_functions_close(teacher, student)
    )
    is_unpredictable = fits_different_function or not model.has_unmodified_units
    min_sensitivity = _FALLBACK_SENSITIVITY if is_unpredictable else _BUILT_IN_SENSITIVITY
    return max([min_sensitivity, *sensitivities])


@lru_cache
def _are_functions_close(teacher: ModelFunction | None, student: ModelFunction) -> bool:
    """Return whether `teacher` exists and equals `student` on the grid, up to rounding error."""
    if not teacher:
        return False
    teacher_values, student_values = _evaluate_on_grid(teacher, 1), _evaluate_on_grid(student, 1)
    return np.allclose(teacher_values, student_values, _EQUALITY_TOLERANCE, _ROUNDING_TOLERANCE)


@lru_cache
def has_kink(g: ModelFunction) -> bool:
    """Return whether `g` or its slope is discontinuous, or `g` cannot be evaluated on the grid.

    At such a point, third differences are as large as second differences.
    """
    values = _evaluate_on_grid(g, 1)
    max_second, max_third = (np.abs(np.diff(values, order)).max() for order in (2, 3))
    rounding_error = _ROUNDING_TOLERANCE * np.abs(values).max()
    is_smooth = max_third <= _MAX_SMOOTH_DIFFERENCE_RATIO * max_second + rounding_error
    return not is_smooth


def _evaluate_on_grid(g: ModelFunction, scale: float) -> Array:
    """Return `g` at `scale` times each field of the grid, or all NaN if it raises an exception."""
    fields = (scale * _FIELD_GRID).tolist()
    try:
        return np.array([g.implementation(field) for field in fields], float)
    except Exception:  # The run reports the exception if it ever reaches such a field.
        return _FIELD_GRID * np.nan


@lru_cache
@np.errstate(all="ignore")
def _estimate_function_sensitivity(g: ModelFunction, scale: float, includes_sign: bool) -> float:
    """Return N times the Gaussian approximation's relative error for `g`, by Edgeworth's series.

    For a student far from the teacher, the loss weights the field by g². Near the teacher, it
    weights it by g′² times the square of a second field. The fields' cumulants are κ₄ = −6/N and
    κ₂₂ = −2/N.

    Args:
        scale: The standard deviation of the field.
        includes_sign: Whether to take the maximum with the same result for sign(g).
    """
    u, values = _FIELD_GRID, _evaluate_on_grid(g, scale)
    density, hermite2, hermite4 = np.exp(-u * u / 2), u**2 - 1, u**4 - 6 * u**2 + 3
    sensitivities = []
    for outputs in (values, np.sign(values)) if includes_sign else (values,):
        slopes = np.gradient(outputs)
        far_weights = density * (outputs * outputs + _MIN_LOSS_WEIGHT)
        near_weights = density * (slopes * slopes + _MIN_LOSS_WEIGHT)
        sensitivities.append(abs(far_weights @ hermite4) / 4 / far_weights.sum())
        near_correction = abs(near_weights @ hermite4) / 4 + abs(near_weights @ hermite2)
        sensitivities.append(near_correction / near_weights.sum())
    return float(max(sensitivities)) if np.isfinite(sensitivities).all() else _FALLBACK_SENSITIVITY
