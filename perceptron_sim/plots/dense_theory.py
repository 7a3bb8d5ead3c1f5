"""Recompute a dataset's theory between its stored values, so that it is drawn as a smooth line."""

import time
from collections.abc import Hashable, Mapping

import numpy as np

from ..analysis.stored_theory import recompute_theory
from ..arrays import Array
from ..config.options import OPTIONS
from ..model.defaults import DERIVED_DEFAULTS
from .curves import Curve
from .series import MIN_LINE_POINTS

_SOLVE_TIMEOUT_SECONDS = 4.0  # for all curves of a plot, which should stay interactive
_ALPHA_POINT_COUNT = 300  # enough for a smooth line
_SWEEP_POINT_COUNT = 60  # fewer, since each value of a swept option needs a separate solution
# The tolerances within which a recomputed theory is visually the same as the stored one.
_MATCH_RTOL = 0.02
_MATCH_ATOL_FRACTION = 1e-3  # of the largest stored magnitude


class DenseTheorySolver:
    """Recomputes the theories of one plot on dense grids, with a cache and a common timeout."""

    def __init__(self, user_functions: Mapping[str, object]) -> None:
        self.user_functions = user_functions
        self.deadline: float | None = None
        self._solution_cache: dict[Hashable, Array | None] = {}

    def _is_before_deadline(self) -> bool:
        return self.deadline is None or time.monotonic() < self.deadline

    def _solve_cached(self, curve: Curve, alphas: Array, **overrides: float) -> Array | None:
        """Return the theory of `curve` at `alphas`, with `overrides` replacing swept values.

        The result is None if the theory cannot be recomputed or the deadline has passed.
        """
        point = curve.swept_values | overrides
        key = id(curve.source), curve.y, *point.items(), (alphas[0], alphas[-1], len(alphas))
        if key not in self._solution_cache:
            solution = None
            if self._is_before_deadline():
                solution = recompute_theory(
                    curve.source, point, curve.y, alphas, self.user_functions, curve.parameters
                )
            self._solution_cache[key] = solution
            # The timeout starts after the first solution, so that it excludes compilation.
            self.deadline = self.deadline or time.monotonic() + _SOLVE_TIMEOUT_SECONDS
        solution = self._solution_cache[key]
        if solution is None:
            return None
        # The solution of a model with a single unit lacks the unit axes.
        missing_axes = [1] * (1 + len(curve.unit_indices) - solution.ndim)
        solution = solution.reshape(*solution.shape, *missing_axes)
        for unit_index in reversed(curve.unit_indices):
            solution = solution[..., unit_index]
        return solution

    def solve_over_alpha(self, curve: Curve, logarithmic: bool) -> tuple[Array, Array] | None:
        """Return a dense grid of α, geometric if `logarithmic`, and the theory of `curve` on it.

        The result is None if the stored grid is dense already, or its theory is not reproduced.
        """
        x = curve.x[curve.x > 0] if logarithmic else curve.x
        if len(x) < 2 or np.isnan(curve.theory).all() or len(x) >= _ALPHA_POINT_COUNT / 2:
            return None
        make_grid = np.geomspace if logarithmic else np.linspace
        alphas = np.union1d(make_grid(x[0], x[-1], _ALPHA_POINT_COUNT)[1:-1], x)
        theory = self._solve_cached(curve, alphas)
        if theory is None:
            return None
        is_match = _matches_stored_theory(theory[alphas.searchsorted(x)], curve.theory[-len(x) :])
        return (alphas, theory) if is_match else None

    def solve_parametric_curve(self, y: Curve, x: Curve, _logarithmic: bool) -> tuple[Array, Array]:
        """Return the theories of `x` and `y` on a common grid of α, as far as they are valid."""
        dense_x, dense_y = self.solve_over_alpha(x, True), self.solve_over_alpha(y, True)
        if dense_x and dense_y:
            (alphas, x_theory), (_, y_theory) = dense_x, dense_y
        else:
            alphas, x_theory, y_theory = x.x, x.theory, y.theory
        is_valid = alphas <= y.theory_holds_until
        return x_theory[is_valid], y_theory[is_valid]

    def solve_over_option(
        self, curves: list[Curve], name: str, alpha: float, theory: Array, logarithmic: bool
    ) -> tuple[Array, Array] | None:
        """Return dense values of the option `name` and the theory at each, by repeated bisection.

        Args:
            curves: Curves that differ only in that option, in increasing order of it.
            alpha: The α at which the theory is evaluated.
            theory: The stored theory of each curve at `alpha`.
            logarithmic: Whether to bisect at the geometric mean.

        Returns:
            None if the option cannot be varied continuously, the stored theory is not reproduced,
            or the timeout leaves too few values for a line.
        """
        x = np.array([curve.options[name] for curve in curves], float)
        is_integer = name in OPTIONS and OPTIONS[name].annotation == "int"
        changes_derived_default = any(
            len({curve.parameters.get(parameter) for curve in curves}) > 1
            for parameter in {*DERIVED_DEFAULTS} - {name}
        )
        if (
            is_integer
            or changes_derived_default
            or np.isnan(theory).all()
            or any(alpha > curve.theory_holds_until for curve in curves)
            or (np.diff(x) <= 0).any()
        ):
            return None

        def solve_at(option_value: float) -> float:
            solution = self._solve_cached(curves[0], np.array([alpha]), **{name: option_value})
            return np.nan if solution is None else solution.item()

        first_finite = np.isfinite(theory).argmax()
        recomputed = np.array([solve_at(x[first_finite])])
        if not _matches_stored_theory(recomputed, theory[[first_finite]]):
            return None
        while 1 < len(x) < _SWEEP_POINT_COUNT:
            midpoints = np.sqrt(x[1:] * x[:-1]) if logarithmic else (x[1:] + x[:-1]) / 2
            midpoint_theory = [solve_at(midpoint) for midpoint in midpoints.tolist()]
            if not self._is_before_deadline():
                break
            theory = np.insert(theory, range(1, len(x)), midpoint_theory)
            x = np.insert(x, range(1, len(x)), midpoints)
        return (x, theory) if len(x) >= MIN_LINE_POINTS else None


def _matches_stored_theory(recomputed: Array, stored: Array) -> bool:
    """Return whether the theories agree. They differ if a user-defined function was edited."""
    atol = _MATCH_ATOL_FRACTION * np.abs(stored[np.isfinite(stored)]).max(initial=0)
    return bool(np.allclose(recomputed, stored, rtol=_MATCH_RTOL, atol=atol, equal_nan=True))
