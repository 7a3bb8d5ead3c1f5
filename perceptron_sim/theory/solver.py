"""Solve the theory of a model. Other packages use the theories through this module."""

import numpy as np

from ..arrays import Array
from ..errors import PsimError
from ..model.model import Model
from .base import TheorySolution
from .evaluation_cache import EvaluationCache
from .registry import iter_supporting_theories, select_theory
from .stability import find_validity_limit

__all__ = ["TheorySolution", "get_unsupported_reason", "solve_model"]


def get_unsupported_reason(model: Model) -> str | None:
    """Return None if a theory solves `model`, and otherwise the most general theory's reason."""
    reasons = []
    # This runs for every point of a sweep. The general theory usually decides at once, whereas a
    # special case may have to analyse the model's symmetry.
    for theory in iter_supporting_theories(model, general_first=True):
        reason = theory.get_unsupported_reason(model)
        if reason is None:
            return None
        reasons.append(reason)
    return reasons[0]


def solve_model(
    model: Model,
    alphas: Array,
    *,
    as_matrices: bool = False,
    check_finite_size: bool = False,
    evaluation_cache: EvaluationCache | None = None,
) -> TheorySolution:
    """Solve `model` with the preferred theory. A failure is reported in the solution, not raised.

    Args:
        model: a model for which `get_unsupported_reason` returns None.
        alphas: increasing values of α. A discrete model rounds them down to whole steps.
        as_matrices: whether to report the overlaps as matrices, rather than as `r` and `q`.
        check_finite_size: whether to compute `holds_until` for students of the model's N.
        evaluation_cache: stores intermediate results, so that the solver can be resumed.
    """
    evaluation_cache = evaluation_cache or EvaluationCache()
    if model.is_discrete:
        alphas = np.array([model.floor_to_step(alpha) for alpha in alphas.tolist()])
    failure_prefix = f"the theory of rule {model.rule.name} failed"
    try:
        solution = select_theory(model).solve(model, alphas, as_matrices, evaluation_cache)
        if solution.failure:
            return solution._replace(failure=f"{failure_prefix} {solution.failure}")
        if check_finite_size:
            holds_until = find_validity_limit(model, float(alphas[-1]), evaluation_cache)
            return solution._replace(holds_until=holds_until)
        return solution
    except PsimError as error:
        return TheorySolution({}, f"{failure_prefix} to start: {error}")
