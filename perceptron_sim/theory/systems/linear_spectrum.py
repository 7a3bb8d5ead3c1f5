"""The exact mean, at any N, of a linear unit whose inputs have a spectrum of variances s_i.

Let w = J − B, and g = γ/N. The mean of w_i is m(s_i) B_i, and that of w_i² is p(s_i) B_i² + v(s_i).
With k = 1 − decay/N, c = 1 − k, and the mean squared error E = Σ s_i ⟨w_i²⟩/N + ⟨θ²⟩, a step is

    m ← (k − g s) m − c
    p ← a p − 2c (k − g s) m + c²        where a = k² − 2 k g s + 2 g² s²
    v ← a v + N g² s (E + σ²)
    ⟨θ²⟩ ← (1 − 2 g bias_rate) ⟨θ²⟩ + (g bias_rate)² (E + σ²)

The array of moments holds m, p and v at each node s, then ⟨θ²⟩, and a constant 1 that makes the
step linear. The first steps of each stage are taken individually. After them only slow modes
remain, and the solver integrates the ODE whose time-one map the step is.
"""

import math
from itertools import pairwise

import numpy as np

from ...arrays import Array
from ...model.effects import Effect
from ...model.model import Model
from ...model.order_parameters import OrderParameters
from ..base import Theory, TheorySolution
from ..evaluation_cache import EvaluationCache
from ..lsoda import solve_with_lsoda
from ..ode_theory import compute_overlap_curves
from ..trajectory import RETRY_ALPHA_FRACTION
from .ode_system import IntegrationError
from .spectrum import SpectrumQuadrature, build_spectrum_quadrature

# The recurrence contains these effects. Normalisation is not linear in J, and the others would
# need additional moments.
SUPPORTED_EFFECTS = (
    Effect.ANISOTROPY | Effect.TARGET_NOISE | Effect.LEARNT_BIAS | Effect.WEIGHT_DECAY
)
# After this many individual steps the ODE is accurate to 10⁻⁶, down to ε_g = 10⁻¹².
_DISCRETE_STEP_COUNT = 3000
# The ODE tolerances. The absolute one is far below the rounding errors of a simulation.
_RELATIVE_TOLERANCE = 1e-9
_ABSOLUTE_TOLERANCE = 1e-40
_MAX_ODE_STEPS = 10**6
# Values of ln(N t) for the integral over t in `_compute_direction_moments`, whose integrand is
# smooth and vanishes at both ends.
_LOG_T_GRID = np.linspace(-30, 60, 361)


class LinearSpectrumTheory(Theory):
    name = "linear spectrum"
    method = "the exact recurrence of the first two moments at finite N"
    tolerance = 1e-6

    def supports_model(self, model: Model) -> bool:
        return (
            bool(model.parameters.spectrum)
            and model.has_single_unit
            and model.has_linear_target
            and model.activation.name == "linear"
            and model.rule.name == "gradient"
            and model.has_only_effects(SUPPORTED_EFFECTS)
        )

    def solve(
        self, model: Model, alphas: Array, as_matrices: bool, evaluation_cache: EvaluationCache
    ) -> TheorySolution:
        quadrature = build_spectrum_quadrature(model)
        moments, failure = _solve_moments(model, quadrature, alphas)
        m, p, v = np.split(moments[:, :-2], 3, axis=1)
        overlap_offset = m @ quadrature.teacher_weights
        squared_distance = p @ quadrature.teacher_weights + v @ quadrature.input_weights
        residual = np.sqrt(np.abs(squared_distance - overlap_offset**2))
        # The products with 0 are NaN from a failure on.
        mean_student = OrderParameters(
            axis_components=1 + overlap_offset[:, None, None],
            residual_factor=residual[:, None, None],
            bias=0 * moments[:, :1],
            state=np.zeros((len(alphas), 0, 1)),
            exponent=0 * overlap_offset,
        )
        eps_g = (squared_distance + moments[:, -2]) / 2
        stages = model.get_stage_indices(alphas)
        sigma = np.array([model.get_stage_value("sigma", stage) for stage in stages])
        eps_p = model.student.compute_prediction_error(eps_g, {"sigma": sigma})
        overlaps = compute_overlap_curves(model, mean_student, as_matrices=False)
        return TheorySolution({"eps_g": eps_g, "eps_p": eps_p} | overlaps, failure)


class _MomentDivergenceError(Exception):
    """Aborts the integration, since a moment has left the student's range at `step`."""

    def __init__(self, step: float) -> None:
        self.step = step


def _solve_moments(
    model: Model, quadrature: SpectrumQuadrature, alphas: Array
) -> tuple[Array, str | None]:
    """Return the moments as [α, moment], which are NaN from a failure on, and its description."""
    record_steps = np.round(alphas * model.parameters.n)
    moments = _compute_initial_moments(model, quadrature)
    records = np.full((len(alphas), len(moments)), np.nan)
    records[record_steps == 0] = moments
    stage_bounds = pairwise([*model.get_stage_start_examples(), math.inf])
    try:
        for stage, (start, end) in enumerate(stage_bounds):
            if start < record_steps[-1]:
                steps = range(int(start), int(min(end, record_steps[-1])))
                recurrence = _MomentRecurrence(model, stage, quadrature)
                moments = recurrence.advance_moments(moments, steps, record_steps, records)
    except _MomentDivergenceError as error:
        cause = "the student's norm diverged, since the rate is too high; lower --rate"
        return records, f"at α = {error.step / model.parameters.n:.4g}: {cause}"
    except IntegrationError as error:
        return records, f"after α = {start / model.parameters.n:.4g}: {error}"
    return records, None


def _compute_initial_moments(model: Model, quadrature: SpectrumQuadrature) -> Array:
    """Return the moments at α = 0: m, p and v at each node, ⟨θ²⟩ = 0, and the constant 1."""
    q0, r0 = model.parameters.q0, model.parameters.r0
    is_random = r0 == "random"
    r0 = 0.0 if is_random else float(r0)
    m = np.full(len(quadrature.variances), r0 * math.sqrt(q0) - 1)
    direction_p, direction_v = _compute_direction_moments(
        model.parameters.n, quadrature, is_perpendicular=not is_random
    )
    squared_residual = q0 * (1 - r0 * r0)
    p, v = m * m + squared_residual * direction_p, squared_residual * direction_v
    return np.concatenate([m, p, v, [0.0, 1.0]])


def _compute_direction_moments(
    n: int, quadrature: SpectrumQuadrature, is_perpendicular: bool
) -> tuple[Array, Array]:
    """Return p and v at each node for a Gaussian `n`-vector x, normalised in the metric of s.

    If `is_perpendicular`, its component along the teacher B is removed before the normalisation.
    The factor 1/|x|² is written as ∫ exp(−t|x|²) dt, so that each t contributes a Gaussian with the
    reduced variances s/(1 + 2ts).
    """
    s, teacher_weights, input_weights = quadrature
    t = np.exp(_LOG_T_GRID)[:, None] / n
    reduced_variances = s / (1 + 2 * t * s)
    log_weights = -n / 2 * np.log1p(2 * t * s) @ (input_weights / s)
    p_integrand = np.zeros_like(reduced_variances)
    if is_perpendicular:
        # The component along B does not count in |x|², and is then projected out.
        teacher_variance = (reduced_variances @ teacher_weights)[:, None]
        determinant_ratio = (1 / (1 + 2 * t * s) @ teacher_weights)[:, None]
        numerator = 2 * t * reduced_variances**2 - 2 * reduced_variances + teacher_variance
        p_integrand = numerator / determinant_ratio
        log_weights -= np.log(determinant_ratio[:, 0]) / 2
    weights = np.exp(log_weights) * t[:, 0] * (_LOG_T_GRID[1] - _LOG_T_GRID[0])
    return weights @ p_integrand, n * weights @ reduced_variances / s


class _MomentRecurrence:
    """The step of the moments in one stage of the schedule, in the module's notation."""

    def __init__(self, model: Model, stage: int, quadrature: SpectrumQuadrature) -> None:
        self.model = model
        self.parameter_values = model.get_stage_values(stage)
        self.sigma = model.get_stage_value("sigma", stage)
        self.bias_rate = model.get_stage_value("bias_rate", stage)
        self.quadrature = quadrature

    def compute_increment(self, moments: Array, step: float) -> Array:
        """Return what step number `step` adds to `moments`. The result is linear in `moments`."""
        values, n = self.parameter_values, self.model.parameters.n
        s, teacher_weights, input_weights = self.quadrature
        evaluate = self.model.step.build_python_evaluator("learning_rate", "weights_from_weights")
        learning_rate, mixing_rate = evaluate(values | {"alpha": max(step, 0) / n})
        g, c, count = learning_rate / n, -mixing_rate / n, len(s)
        m, p, v = moments[:count], moments[count : 2 * count], moments[2 * count : 3 * count]
        squared_bias, constant = moments[-2:]
        contraction = c + g * s  # 1 − (k − g s)
        growth = contraction * (contraction - 2) + (g * s) ** 2  # a − 1
        noise_variance = constant * self.sigma**2
        squared_error = p @ teacher_weights + v @ input_weights + squared_bias + noise_variance
        dm = -contraction * m - c * constant
        dp = growth * p - 2 * c * (1 - contraction) * m + c * c * constant
        dv = growth * v + n * g * g * s * squared_error
        g_bias = g * self.bias_rate
        d_squared_bias = g_bias * (g_bias * squared_error - 2 * squared_bias)
        return np.concatenate([dm, dp, dv, [d_squared_bias, 0.0]])

    def compute_derivatives(self, moments: Array, step: float) -> Array:
        """Return the derivative of `moments` with respect to the step number.

        If a step multiplies them by 1 + D, this is ln(1 + D) times `moments`, to third order in D.
        """
        self._check_divergence(moments, step)
        # A step uses the learning rate at its start, which is half a step before its midpoint.
        rate_step = step - 0.5
        first_order = self.compute_increment(moments, rate_step)
        second_order = self.compute_increment(first_order, rate_step)
        return first_order - second_order / 2 + self.compute_increment(second_order, rate_step) / 3

    def _check_divergence(self, moments: Array, step: float) -> None:
        """Raise `_MomentDivergenceError` if a moment is NaN or exceeds the student's largest Q."""
        if not moments.max() < self.model.student.q_range[1]:
            raise _MomentDivergenceError(step)

    def advance_moments(
        self, moments: Array, steps: range, record_steps: Array, records: Array
    ) -> Array:
        """Apply `steps` to `moments`, and return the final moments.

        Args:
            record_steps: for each row of `records`, the step count after which it is filled in.
            records: the output, as [α, moment]. After a divergence, its earlier rows are valid.
        """
        for step in steps[:_DISCRETE_STEP_COUNT]:
            moments = moments + self.compute_increment(moments, step)
            self._check_divergence(moments, step)
            records[record_steps == step + 1] = moments
        ode_steps = steps[_DISCRETE_STEP_COUNT:]
        if not ode_steps:
            return moments
        is_inside = (ode_steps.start < record_steps) & (record_steps <= ode_steps.stop)
        times = np.array([ode_steps.start, *record_steps[is_inside], ode_steps.stop], float)
        try:
            solution = solve_with_lsoda(
                self.compute_derivatives,
                moments,
                times,
                rtol=_RELATIVE_TOLERANCE,
                atol=_ABSOLUTE_TOLERANCE,
                mxstep=_MAX_ODE_STEPS,
            )
        except _MomentDivergenceError as error:
            safe_steps = record_steps[
                is_inside & (record_steps < RETRY_ALPHA_FRACTION * error.step)
            ]
            if len(safe_steps):
                retry_steps = range(ode_steps.start, int(safe_steps[-1]))
                self.advance_moments(moments, retry_steps, record_steps, records)
            raise
        records[is_inside] = solution[1:-1]
        return np.asarray(solution[-1])
