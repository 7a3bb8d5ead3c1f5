"""Compute `theory_holds_until`, by applying departure.py to the systems that the theories offer."""

import math

import numpy as np

from ..arrays import Array
from ..model.effects import Effect
from ..model.model import Model
from ..model.order_parameters import OrderParameters, build_initial_order_parameters
from .departure import find_departure
from .discrete_trajectory import solve_trajectory
from .evaluation_cache import EvaluationCache
from .fluctuations import Fluctuations
from .registry import iter_supporting_theories
from .systems import symmetry
from .trajectory import Trajectory

# Each descends a loss that is convex in the fields, for a student whose output is linear in them.
_CONVEX_RULES = {
    "hebb",
    "perceptron",
    "hinge",
    "logistic",
    "softmax",
    "multiclass-perceptron",
    "gradient",
    "correlation",
}
# These effects keep such a loss convex in the weights. Normalisation confines J to a sphere, and a
# learnt head makes the output bilinear, so both can create saddles.
_CONVEXITY_PRESERVING_EFFECTS = symmetry.SUPPORTED_EFFECTS & ~(
    Effect.NORMALIZATION | Effect.LEARNT_HEAD
)


def find_validity_limit(
    model: Model, last_alpha: float, evaluation_cache: EvaluationCache
) -> float:
    """Return the α at which the mean of students of the model's N departs from the theory.

    The result is infinite if no fluctuation that is growing by `last_alpha` leads to a departure.
    """
    if _has_no_unstable_mode(model):
        return math.inf
    initial_student = build_initial_order_parameters(model)
    theories = list(iter_supporting_theories(model))

    def solve_reference(alphas: Array) -> Trajectory:
        systems = (theory.create_reference_system(model, initial_student) for theory in theories)
        return solve_trajectory(next(filter(None, systems)), alphas, evaluation_cache, "reference")

    def create_fluctuations(student: OrderParameters) -> Fluctuations:
        candidates = (theory.create_fluctuations(model, student) for theory in theories)
        return next(filter(None, candidates))

    return find_departure(model, last_alpha, solve_reference, create_fluctuations, evaluation_cache)


def _has_no_unstable_mode(model: Model) -> bool:
    """Return whether `model` is known to be stable without analysis, as the papers' models are.

    Descent on a convex loss has no saddle. Under any other rule, a single unit acquires an overlap
    with a target that is linear in the teacher's field from every initial state. So it has no
    saddle either, unless a bias or a mirror-symmetric axis gives it a symmetry to break.
    """
    has_convex_loss = (
        model.activation.name in ("sign", "argmax", "linear")
        and model.rule.name in _CONVEX_RULES
        and model.has_only_effects(_CONVEXITY_PRESERVING_EFFECTS)
    )
    return has_convex_loss or (
        model.has_single_unit
        and model.has_linear_target
        and model.activation.learns_from_zero
        and not model.step.has_name("bias_rate")
        and not symmetry.find_zero_axes(model, np.zeros((1, model.axis_count))).any()
    )
