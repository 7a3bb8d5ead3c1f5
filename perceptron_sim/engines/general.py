"""Assemble a general engine from driver.py, the step of step.py, and a vector algebra."""

from typing import TypeVar

from ..kernels.lanes import KernelShape
from ..model.step import StepGraph
from . import driver
from .state import EngineArguments, EngineRoutines, GroupRoutines
from .step import run_steps
from .step_state import StepState, VectorAlgebra, compose_quantities

ArgumentsT = TypeVar("ArgumentsT", bound=EngineArguments)
StepStateT = TypeVar("StepStateT", bound=StepState)


def build_general_constants(
    algebra: VectorAlgebra[ArgumentsT, StepStateT], step: StepGraph, shape: KernelShape
) -> dict[str, object]:
    """Return the ClassVars of `StepState` by name, for the general engine that uses `algebra`."""
    routines: GroupRoutines[ArgumentsT, StepStateT] = EngineRoutines(
        advance_group=driver.train_with_checks,
        train_group=run_steps,
        measure_norms=algebra.measure_norms,
        measure_overlaps=algebra.measure_overlaps,
        scale_vectors=algebra.scale_vectors,
    )
    return {"routines": routines, "algebra": algebra, "quantities": compose_quantities(step, shape)}
