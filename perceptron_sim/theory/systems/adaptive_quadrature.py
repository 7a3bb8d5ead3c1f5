"""One unit with batches, momentum or averaging: the general equations with one unit's integrals."""

from functools import partial

import numpy as np

from ...model.effects import Effect
from ...model.model import Model
from ...model.order_parameters import OrderParameters
from ..multi_unit_theory import MultiUnitTheory
from . import one_unit
from .multi_unit import MultiUnitSystem, Overlaps, UpdateAverages, get_step_tolerance
from .ode_system import ODESystem
from .scale_free import normalize_if_scale_free

# With these effects a step takes only J's update and the states' changes from an example, which one
# unit's integrals provide. An undeclared part may read other fields, and reused examples are not
# independent of the student.
SUPPORTED_EFFECTS = one_unit.SUPPORTED_EFFECTS | Effect.BATCHES | Effect.LINEAR_AUXILIARY_VECTORS
# The finest relative ODE tolerance, which is slightly above the error of the integrals.
_MIN_STEP_TOLERANCE = 3e-8


class AdaptiveQuadratureTheory(MultiUnitTheory):
    name = "adaptive quadrature"
    method = "one unit's adaptive quadrature, in the equations for several vectors"
    tolerance = 1e-6

    def supports_model(self, model: Model) -> bool:
        return (
            model.has_single_unit
            and not model.parameters.spectrum
            and model.has_only_effects(SUPPORTED_EFFECTS)
        )

    def create_system(self, model: Model, initial_student: OrderParameters) -> ODESystem:
        factory = partial(AdaptiveQuadratureSystem, model, step_tolerance=get_step_tolerance(model))
        return normalize_if_scale_free(model, factory, initial_student)

    def create_approximate_system(
        self, model: Model, initial_student: OrderParameters, step_tolerance: float
    ) -> MultiUnitSystem:
        return AdaptiveQuadratureSystem(model, initial_student, step_tolerance)


class AdaptiveQuadratureSystem(MultiUnitSystem):
    """The general equations for a single unit, with the averages of a `OneUnitSystem`."""

    def __init__(
        self, model: Model, initial_student: OrderParameters, step_tolerance: float
    ) -> None:
        super().__init__(model, initial_student, max(step_tolerance, _MIN_STEP_TOLERANCE))
        self.one_unit_system = one_unit.OneUnitSystem(model, initial_student.select_weights())

    def create_restarted(self, initial_student: OrderParameters) -> "AdaptiveQuadratureSystem":
        return AdaptiveQuadratureSystem(self.model, initial_student, self.relative_tolerance)

    def enter_stage(self, stage: int) -> None:
        super().enter_stage(stage)
        self.one_unit_system.enter_stage(stage)

    def compute_averages(self, student: Overlaps, alpha: float) -> UpdateAverages:
        components, scalars = student.axis_components[0], student.scalars
        averages = self.one_unit_system.evaluate_averages(
            components, abs(student.gram[0, 0]), scalars[0, 0], scalars[1:, 0], alpha
        )
        slope = averages.mean_update_slope / averages.norm if averages.norm else 0.0
        scalar_changes = np.append(0.0, averages.state_changes)[:, None]
        if self.model.step.has_name("bias_rate"):
            scalar_changes[:1] = self.compute_scalar_changes(
                scalars, alpha, 1, update=averages.mean_update
            )
        weight_averages = UpdateAverages(
            axis_products=(averages.axis_coefficients + slope * components)[None],
            slopes=np.array([[slope]]),
            second_moment=np.array([[averages.mean_square_update]]),
            scalar_changes=scalar_changes,
        )
        return self.extend_to_all_vectors(weight_averages)
