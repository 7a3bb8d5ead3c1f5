"""The terms of the equations that do not depend on the examples, in the limit N → ∞.

A step mixes each unit's vectors (as `decay` does), rescales J (as `normalize` does), and rotates
the teacher. A holds the vectors' components on the axes, and G is the Gram matrix of their
residuals. With M the matrix of the mixing rates, plus the rescaling rate on its diagonal,

    dA/dα += M A − drift · A        dG/dα += M G + G Mᵀ + 2 drift · A Aᵀ

If the theory takes discrete steps of h in α, d/dα denotes the increment of one step divided by h.
"""

import math
from collections.abc import Iterable

import numpy as np

from ...arrays import Array
from ...model.model import Model

# For a shorter step in α, the limit `rescaling_rate` is more accurate than (`rescaling` − 1)/h.
_MIN_DISCRETE_STEP_LENGTH = 1e-6
# These parts contribute to the rescaling only by defining the norm that it maintains.
_INITIAL_STATE_PARTS = {"start", "start_overlaps"}


def get_unsupported_reason(model: Model) -> str | None:
    """Return why the model's rescaling or mixing has no known limit for N → ∞, or None."""
    step = model.step
    parts_without_rate = (
        step.get_contributing_parts("rescaling")
        - step.get_contributing_parts("rescaling_rate")
        - _INITIAL_STATE_PARTS
    )
    if parts_without_rate:
        parts = " and ".join(sorted(parts_without_rate))
        return f"there is no theory with {parts}, which defines rescaling but not rescaling_rate"
    for name in filter(step.has_name, step.mixing_names):
        if not step.is_constant(name) or step.reads_any("n", outputs=[name]):
            parts = " and ".join(sorted(step.get_contributing_parts(name)))
            return f"there is no theory with {parts}, whose {name} is not a constant rate"
    return None


class DeterministicTerms:
    """The mixing, rescaling and drift terms of the ODE in one stage of the schedule.

    Attributes:
        parameter_values: the model's parameters in this stage, with N = ∞.
        mixing_matrix: M without the rescaling, as [vector, vector].
        step_length: h, which is 0 for a continuous theory.
        preserves_current_norm: whether a step restores the current Q rather than the initial Q.
    """

    def __init__(self, model: Model, stage: int) -> None:
        self.step = step = model.step
        self.parameter_values = model.get_stage_values(stage) | {"n": math.inf}
        self.unit_count = model.parameters.units
        mixing_rates = step.build_python_evaluator(*step.mixing_names)(self.parameter_values)
        unit_matrix = np.reshape(mixing_rates, (len(step.vector_names), len(step.vector_names)))
        self.mixing_matrix = np.kron(unit_matrix, np.eye(self.unit_count))
        self.drift = model.get_stage_value("drift", stage)
        self.bias_rate = model.get_stage_value("bias_rate", stage)
        self.lam = model.get_stage_value("lam", stage)
        self.sigma = model.get_stage_value("sigma", stage)
        self.step_length = model.alpha_per_step if model.is_discrete else 0.0
        self.preserves_current_norm = False

    def compute_rescaling_rate(
        self, q: float, q_growth: float, scalars: Iterable[float] = ()
    ) -> float:
        """Return the rate at which one unit's J is rescaled.

        Args:
            q: the unit's squared norm Q.
            q_growth: dQ/dα from all other terms.
            scalars: the unit's bias and states, in the order of `step.scalar_names`.
        """
        if not self.step.has_name("rescaling"):
            return 0.0
        values = self.parameter_values | dict(zip(self.step.scalar_names, scalars, strict=False))
        values |= {"q": q, "q_growth": q_growth, "q_after_update": q + self.step_length * q_growth}
        if self.step_length < _MIN_DISCRETE_STEP_LENGTH:
            return self.step.build_python_evaluator("rescaling_rate")(values)[0]
        overrides = {"initial_q": q} if self.preserves_current_norm else {}
        evaluate = self.step.build_python_evaluator("rescaling", inputs=tuple(overrides))
        (factor,) = evaluate(values | overrides)
        return (factor - 1) / self.step_length

    def apply_rescaling(
        self, components: Array, gram: Array, scalars: Array, d_components: Array, d_gram: Array
    ) -> tuple[Array, Array]:
        """Return dA/dα and dG/dα including the rescaling of J.

        Args:
            components: A, as [vector, axis].
            gram: G, as [vector, vector].
            scalars: the biases and states, as [1 + state, unit].
            d_components: dA/dα from the examples and the mixing.
            d_gram: dG/dα from the examples and the mixing.
        """
        if not self.step.has_name("rescaling"):
            return d_components, d_gram
        h = self.step_length
        q, q_growth = compute_norm_growth(components, gram, d_components, d_gram, h)
        rates = np.zeros(len(q))  # Auxiliary vectors are not rescaled.
        rates[: self.unit_count] = [*map(self.compute_rescaling_rate, q, q_growth, scalars.T)]
        pair_rates = rates[:, None] + rates + h * np.outer(rates, rates)
        return (
            d_components + rates[:, None] * (components + h * d_components),
            d_gram + pair_rates * (gram + h * d_gram),
        )

    def apply_drift(
        self, components: Array, d_components: Array, d_gram: Array
    ) -> tuple[Array, Array]:
        """Return dA/dα and dG/dα including the teacher's rotation, which ends a step.

        `components` is A, and `d_components` and `d_gram` are the derivatives from all other terms.
        """
        if not self.drift:
            return d_components, d_gram
        updated = components + self.step_length * d_components
        # The rate at which squared length moves from the axes to the residuals.
        transfer_rate = self.drift * (2 - self.step_length * self.drift)
        return d_components - self.drift * updated, d_gram + transfer_rate * updated @ updated.T


def compute_norm_growth(
    components: Array, gram: Array, d_components: Array, d_gram: Array, h: float
) -> tuple[Array, Array]:
    """Return each vector's Q and dQ/dα from A, G and their derivatives, for steps of length `h`."""
    q = np.square(components).sum(axis=1) + gram.diagonal()
    return q, ((2 * components + h * d_components) * d_components).sum(axis=1) + d_gram.diagonal()
