"""Find brief features in α of a user-defined rule, which the ODE solver could step over."""

import math

import numpy as np

from ..arrays import Array
from ..kernels.elementwise import ElementwiseEvaluator
from ..kernels.user_functions import sample_trial_arguments
from ..model.model import Model

# The scan's spacing in ln α, which is under half of the briefest feature that must be detected.
LOG_ALPHA_SPACING = 4e-4
# The scan starts at this α.
_MIN_ALPHA = 0.01
# The grid of the normalised field x. Its spacing resolves features that are 0.01 wide.
_MAX_FIELD = 6.5
_FIELD_SPACING = 0.009
# The number of trial arguments for a rule that reads no field.
_TRIAL_COUNT_WITHOUT_FIELD = 64
# A fourth difference above this fraction of the values' magnitude is not a rounding error.
_NONSMOOTH_THRESHOLD = 1e-10
# Each non-smooth grid point is widened to an interval of this many points.
_DILATION_WIDTH = 9


def find_nonsmooth_intervals(
    model: Model, stage: int, start: float, end: float
) -> list[tuple[float, float]]:
    """Return the intervals of α between `start` and `end` in which the rule is not smooth in α.

    A user-defined rule that reads α is evaluated on a fine grid of α and of the field, with the
    parameters of schedule stage `stage`. Any other rule has no such intervals.
    """
    start = max(start, _MIN_ALPHA)
    if end <= start or not (model.rule.function.is_user_defined and model.rule.reads_any("alpha")):
        return []
    arguments = _build_trial_arguments(model, end)
    output_names = "update", *model.step.state_change_names
    evaluator = ElementwiseEvaluator(model, model.step, output_names, [*arguments])
    evaluator.enter_stage(stage, n=math.inf)
    # The fourth difference needs two additional points at each end.
    point_count = math.ceil(math.log(end / start) / LOG_ALPHA_SPACING) + 1
    log_alphas = math.log(start) + LOG_ALPHA_SPACING * np.arange(-2, point_count + 2)
    checksums, magnitudes = np.nan_to_num(
        evaluator.compute_checksums(arguments, "alpha", np.exp(log_alphas))
    )
    is_nonsmooth = np.abs(np.diff(checksums, 4)) > _NONSMOOTH_THRESHOLD * magnitudes[2:-2]
    is_in_interval = np.convolve(is_nonsmooth, np.ones(_DILATION_WIDTH), "same") > 0
    edge_indices = np.flatnonzero(np.diff(is_in_interval, prepend=False, append=False))
    intervals = np.exp(log_alphas[2:-1])[edge_indices].clip(start, end).reshape(-1, 2)
    return [(low, high) for low, high in intervals.tolist() if low < high]


def _build_trial_arguments(model: Model, last_alpha: float) -> dict[str, Array]:
    """Return the rule's non-constant arguments by name: a grid of fields, and random values."""
    if model.step.reads_any("field", "x", "h"):
        x = np.arange(-_MAX_FIELD, _MAX_FIELD, _FIELD_SPACING)
    else:
        x = np.zeros(_TRIAL_COUNT_WITHOUT_FIELD)
    samples = sample_trial_arguments([model], last_alpha, len(x))
    arguments = {
        name: values for name, values in samples.items() if name not in model.step.constant_names
    }
    h = x * np.sqrt(arguments["q"])
    field = h * arguments["label"] if model.student.name == "sign" else h
    return arguments | {"x": x, "h": h, "field": field}
