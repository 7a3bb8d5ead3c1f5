"""Compiled elementwise evaluation of a step's quantities on NumPy arrays."""

import math
from collections.abc import Sequence
from functools import partial
from typing import ClassVar, NamedTuple

import numpy as np
from numpy import float64, uintp
from numpy.typing import ArrayLike

from ..arrays import Array
from ..jit.composition import ArgumentsParameter
from ..jit.kernel import load_kernel
from ..jit.machine import is_jit_disabled
from ..jit.primitives import for_each_lane_interleaved
from ..jit.records import Array2, KernelArguments, KernelProgram, RecordArray
from ..model.model import Model
from ..model.step import LANE_CONTEXT, ComposedFunction, StepGraph
from .lanes import KernelShape, LaneGroups, LaneRecord

_LANE_COUNT = 64  # The number of elements evaluated in one pass over the lanes.
# The context of the composed function, which adds the arguments and the index of the element.
_CONTEXT = {**LANE_CONTEXT, "args": ArgumentsParameter, "element": int}


class _ElementwiseOutputs(NamedTuple):
    """The kernel's constants: the function that computes the outputs."""

    quantities: ComposedFunction


class _ElementwiseRecord(LaneRecord):
    step: ClassVar[_ElementwiseOutputs]


class _ElementwiseArguments(KernelArguments):
    lanes: RecordArray[_ElementwiseRecord]
    inputs: Array2[float64]  # [quantity, element]
    outputs: Array2[float64]


class ElementwiseEvaluator:
    """A callable that computes the quantities `output_names` of a step from input arrays.

    Of the `available_names`, only those on which the outputs depend become `input_names`.
    """

    def __init__(
        self,
        model: Model,
        step: StepGraph,
        output_names: Sequence[str],
        available_names: Sequence[str],
    ) -> None:
        self.input_names = tuple(
            name
            for name in available_names
            if step.reads_any(name, outputs=output_names, stop_at={*available_names} - {name})
        )
        self.output_names = tuple(output_names)
        self._kernel = load_kernel("", _build_program, step, self.output_names, self.input_names)
        self._lanes = LaneGroups(_ElementwiseRecord, step, _get_kernel_shape(step), [model])
        self._arguments = _ElementwiseArguments(lanes=self._lanes)
        self.enter_stage(0)

    def enter_stage(self, stage: int, **overrides: float) -> None:
        """Load the constants of schedule stage `stage`, with `overrides` replacing parameters."""
        self._lanes.stage = -1  # Recompute the constants even if the stage is unchanged.
        self._lanes.enter_stage(stage, **overrides)

    def __call__(self, **arrays: ArrayLike) -> Array:
        """Return the outputs as [output, *shape], where `shape` is that of broadcast `arrays`."""
        shape = np.broadcast_shapes(*map(np.shape, arrays.values()))
        inputs = self._stack_inputs(arrays, shape)
        outputs = np.empty((len(self.output_names), *shape))
        self._arguments.inputs = inputs.reshape(len(inputs), math.prod(shape))
        self._arguments.outputs = outputs.reshape(len(outputs), math.prod(shape))
        self._kernel(self._arguments)
        return outputs

    def _stack_inputs(self, arrays: dict[str, ArrayLike], shape: tuple[int, ...]) -> Array:
        """Return the required `arrays` as [input, *shape], without a copy if there is only one."""
        if len(self.input_names) == 1:
            array = arrays[self.input_names[0]]
            if np.shape(array) == shape:
                return np.ascontiguousarray(array, float)[None]
        table = np.empty((len(self.input_names), *shape))
        for row, name in enumerate(self.input_names):
            table[row] = arrays[name]
        return table

    def compute_checksums(self, arrays: dict[str, Array], name: str, values: Array) -> Array:
        """Return a checksum of all outputs for each of the `values` of the input `name`.

        The other inputs are the equally long one-dimensional `arrays`.

        Returns:
            An array [2, value]. Row 0 is a sum of the outputs with fixed random weights, and row 1
                is its scale, √(element count · Σ output²). Non-finite outputs count as 0.
        """
        element_count, args = len(arrays[name]), self._arguments
        args.inputs = np.array([arrays[key] for key in self.input_names])
        args.outputs = np.empty((len(self.output_names), element_count))
        varied_input = args.inputs[self.input_names.index(name)]
        outputs = args.outputs.ravel()
        weights = 1 + np.random.default_rng(0).random(len(outputs))
        checksums = np.zeros((2, len(values)))
        for index, value in enumerate(values.tolist()):
            varied_input[:] = value
            self._kernel(args)
            if not math.isfinite(total := outputs @ weights):
                total = np.nan_to_num(outputs, copy=False, posinf=0, neginf=0) @ weights
            checksums[:, index] = total, math.sqrt(element_count * (outputs @ outputs))
        return checksums


def _get_kernel_shape(step: StepGraph) -> KernelShape:
    return KernelShape.from_step(step, 1 if is_jit_disabled() else _LANE_COUNT)


def _build_program(
    step: StepGraph, output_names: tuple[str, ...], input_names: tuple[str, ...]
) -> KernelProgram:
    """Return the program that computes `output_names` from `input_names` in each element."""
    readers = {name: partial(_read_input, row) for row, name in enumerate(input_names)}
    quantities = step.compose_function(output_names, (), readers, _CONTEXT)
    return KernelProgram(
        _evaluate_elements,
        _ElementwiseArguments,
        {
            "shape": _get_kernel_shape(step),
            "step": _ElementwiseOutputs(quantities),
        },
    )


def _read_input(
    row: int, _state: LaneRecord, _k: int, _i: int, args: _ElementwiseArguments, element: int
) -> float:
    """Return the input in `row` for `element`."""
    return args.inputs[row, uintp(element)]  # An unsigned index needs no check for wraparound.


def _evaluate_elements(args: _ElementwiseArguments) -> None:
    """Fill `args.outputs` from `args.inputs`, in chunks of one element per lane."""
    state, element_count = args.lanes[0], args.outputs.shape[1]
    for first_element in range(0, element_count, state.shape.lane_count):
        active_lane_count = min(state.shape.lane_count, element_count - first_element)
        for_each_lane_interleaved(_evaluate_lane, active_lane_count, (state, args, first_element))


def _evaluate_lane(
    i: int, state: _ElementwiseRecord, args: _ElementwiseArguments, first_element: int
) -> None:
    """Compute column `first_element + i` of `args.outputs` from the same column of the inputs."""
    values = state.step.quantities(state, 0, i, args, first_element + i)
    for row in range(len(values)):
        args.outputs[row, uintp(first_element + i)] = values[row]
