"""The tuned overlap engine for one unit. Its kernel is in single_steps.py and skipping.py."""

import numpy as np
from numpy.typing import NDArray

from ...jit.records import RecordArray
from ...kernels.lanes import KernelShape
from ...kernels.randomness import compute_splitmix64
from ...model.model import Model
from ...model.step import StepGraph
from .. import driver, single_unit
from ..engine import Engine, StudentCosts, estimate_base_costs
from ..state import EngineArguments, EngineRoutines
from . import single_steps, skipping, variates
from .skipping import SkippingState

_LANE_COUNT = 128  # enough to hide the latency of the step's long dependency chain
_UPDATE_NANOSECONDS = 3.0  # the approximate time of one update, for planning a run
_MAX_DENSE_ALPHA = 100  # Beyond this α, the window of the optimal rule shrinks as 1/α.


class SingleChainArguments(EngineArguments):
    groups: RecordArray[SkippingState]


class SingleChainEngine(Engine[SingleChainArguments, SkippingState]):
    """The Markov chain on the overlaps of one unit, which can skip examples without an update."""

    title = "the overlap engine for one unit"
    arguments_type = SingleChainArguments
    state_type = SkippingState

    @staticmethod
    def supports_model(model: Model) -> bool:
        """Return whether the fused single-unit step supports `model`."""
        return single_unit.supports_model(model)

    @staticmethod
    def get_kernel_shape(model: Model, allows_skipping: bool, /) -> KernelShape:
        """Return the kernel shape for `model`, with skipping if it is allowed and is valid."""
        uses_skipping = allows_skipping and skipping.supports_model(model)
        return KernelShape.from_model(model, _LANE_COUNT)._replace(uses_skipping=uses_skipping)

    @staticmethod
    def build_constants(step: StepGraph, shape: KernelShape) -> dict[str, object]:
        """Return the routines and quantities of the fused step, with or without skipping."""
        advance_group = skipping.advance_group if shape.uses_skipping else driver.train_with_checks
        routines = EngineRoutines[SingleChainArguments, SkippingState](
            advance_group=advance_group,
            train_group=single_steps.run_steps,
            measure_norms=single_unit.measure_norms,
            measure_overlaps=single_unit.measure_overlaps,
            scale_vectors=single_unit.scale_vectors,
        )
        return {"routines": routines, "quantities": single_unit.compose_quantities(step, shape)}

    @classmethod
    def estimate_costs(cls, model: Model) -> StudentCosts:
        """Return the costs of one student, allowing for skipping if the rule's window shrinks."""
        costs = estimate_base_costs(model, _UPDATE_NANOSECONDS, _LANE_COUNT)
        has_shrinking_window = (
            model.rule.reads_any("one_minus_q", "one_minus_r2") and model.parameters.omega == 1
        )
        if has_shrinking_window and skipping.supports_model(model):
            return costs._replace(dense_step_count=_MAX_DENSE_ALPHA * model.parameters.n)
        return costs

    def initialize_students(self, generators: NDArray[np.uint64]) -> None:
        """Set the overlaps at α = 0, and derive each student's skipping key from `generators`."""
        axis_components, residual_factor = variates.draw_initial_overlaps(self.block_spec)
        self.set_row(self.rows.axis_components, axis_components)
        self.set_row(self.rows.residual_norm2, np.square(residual_factor[:, 0, 0]))
        self.set_row(self.rows.key, compute_splitmix64(generators[:, 0, 0], generators[:, 1, 0]))
        self.rows.next_step[...] = single_steps.NOT_SKIPPING
