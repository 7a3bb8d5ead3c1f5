"""The general overlap engine, which runs the step of step.py on the algebra of algebra.py."""

import numpy as np
from numpy.typing import NDArray

from ...jit.records import RecordArray
from ...kernels.lanes import KernelShape
from ...model.model import Model
from ...model.step import StepGraph
from ..engine import Engine, StudentCosts, estimate_base_costs
from ..general import build_general_constants
from ..state import EngineArguments
from . import algebra, variates
from .state import ChainState

# Pairs of (maximum overlaps per student, lanes per record), so that a record fits in the L1 cache.
_LANE_COUNTS_BY_SIZE = ((32, 128), (128, 64), (1200, 32))
_MIN_LANE_COUNT = 16
# The approximate time of one update, for planning a run.
_BASE_UPDATE_NANOSECONDS = 5
_UPDATE_NANOSECONDS_PER_OVERLAP = 0.3


class ChainArguments(EngineArguments):
    groups: RecordArray[ChainState]


class GeneralChainEngine(Engine[ChainArguments, ChainState]):
    """The Markov chain on the overlaps for any number of units and auxiliary vectors."""

    title = "the overlap engine"
    arguments_type = ChainArguments
    state_type = ChainState

    @staticmethod
    def get_kernel_shape(model: Model, allows_skipping: bool, /) -> KernelShape:
        """Return the kernel shape for `model`, with fewer lanes for larger students."""
        overlap_count = _count_overlap_elements(model)
        for max_overlap_count, lane_count in _LANE_COUNTS_BY_SIZE:
            if overlap_count <= max_overlap_count:
                return KernelShape.from_model(model, lane_count)
        return KernelShape.from_model(model, _MIN_LANE_COUNT)

    @staticmethod
    def build_constants(step: StepGraph, shape: KernelShape) -> dict[str, object]:
        """Return the kernel constants of the general step on the algebra of overlaps."""
        return build_general_constants(algebra, step, shape)

    @classmethod
    def estimate_costs(cls, model: Model) -> StudentCosts:
        """Return the costs of one student, whose update time is linear in its overlap count."""
        overlap_nanoseconds = _UPDATE_NANOSECONDS_PER_OVERLAP * _count_overlap_elements(model)
        return estimate_base_costs(
            model,
            update_nanoseconds=_BASE_UPDATE_NANOSECONDS + overlap_nanoseconds,
            group_size=cls.get_kernel_shape(model, False).lane_count,
        )

    def initialize_students(self, generators: NDArray[np.uint64]) -> None:
        """Set each student's overlaps at α = 0. This engine does not need `generators` for that."""
        axis_components, residual_factor = variates.draw_initial_overlaps(self.block_spec)
        self.set_row(self.rows.axis_components, axis_components)
        self.set_row(self.rows.residual_factor, residual_factor)


def _count_overlap_elements(model: Model) -> int:
    """Return the number of elements in one student's `axis_components` and `residual_factor`."""
    vector_count = model.parameters.units * len(model.step.vector_names)
    return int(vector_count * (vector_count + model.axis_count))
