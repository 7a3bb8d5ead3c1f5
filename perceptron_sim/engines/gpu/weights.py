"""The explicit-weight engines on a GPU: the general engine, and the bit pass.

Each student is simulated by a thread group. These classes choose the group's size, and convert
vectors between their natural order and the device layout of thread_groups.py. Initialization and
errors are inherited from the CPU engines. Stored examples are not supported on a GPU.
"""

from abc import ABC, abstractmethod
from typing import TypeVar

import numpy as np
from numpy import float32, float64, uint64

from ...arrays import Array
from ...kernels.lanes import KernelShape
from ...model.model import Model
from ...model.step import StepGraph
from ..general import build_general_constants
from ..state import EngineRoutines
from ..step_state import NORM_TIE_TOLERANCE, UPDATE_TIE_TOLERANCE
from ..weights.bit_pass import BitPassEngine
from ..weights.examples import StoredExamples
from ..weights.explicit import ExplicitEngine
from ..weights.general import GeneralWeightsEngine
from ..weights.initialization import append_auxiliary_vectors
from ..weights.inputs import Float32Array
from . import algebra, bit_steps, thread_slices
from .algebra import INPUT_ROW_COUNT, VectorSliceArguments, VectorSliceState
from .bit_state import BitSliceArguments, BitSliceState
from .engine import GpuEngine
from .thread_entry import StudentTransfer
from .thread_groups import WORD_BITS, ThreadGroup

_ArgumentsT = TypeVar("_ArgumentsT", bound=thread_slices.ThreadGroupArguments)
_StateT = TypeVar("_StateT", bound=thread_slices.ThreadState)

# The bit pass counts an input's negative components in float32, which is exact up to this number.
_MAX_EXACT_COUNT = 2**24


class _ThreadGroupEngine(GpuEngine[_ArgumentsT, _StateT], ABC):
    """A GPU engine in which each student's vectors are distributed over a group of threads."""

    @staticmethod
    @abstractmethod
    def get_component_bytes(shape: KernelShape) -> int:
        """Return the bytes that a thread holds for one component, summed over all vectors.

        This determines how long a slice can be and still fit in registers.
        """

    @classmethod
    def get_thread_group(cls, model: Model) -> ThreadGroup:
        """Return the layout of the thread group that simulates one student of `model`."""
        shape = cls.get_kernel_shape(model, False)
        return ThreadGroup.from_vector_size(
            model.parameters.n, shape.has_binary_inputs, cls.get_component_bytes(shape)
        )

    @classmethod
    def get_thread_shape(cls, model: Model, allows_skipping: bool) -> KernelShape:
        """Return the shape of a thread's private record, including its slices in registers."""
        thread_group = cls.get_thread_group(model)
        shape = super().get_thread_shape(model, allows_skipping)
        return shape._replace(
            thread_group_size=thread_group.thread_count,
            thread_slice_size=thread_group.slice_length if thread_group.uses_registers else 0,
            input_block_size=1,
        )

    @classmethod
    def estimate_gpu_bytes(cls, model: Model) -> int:
        """Return the device memory for one student's record, vectors, scratch and inputs."""
        vector_bytes = cls.get_component_bytes(cls.get_kernel_shape(model, False))
        # The scratch is at most as large as the vectors, and the inputs are float32.
        entry_bytes = 2 * vector_bytes + 4 * INPUT_ROW_COUNT
        entry_count = cls.get_thread_group(model).vector_length
        return super().estimate_gpu_bytes(model) + entry_bytes * entry_count

    def configure_thread_groups(self) -> ThreadGroup:
        """Set the kernel arguments `vector_length` and `bits`, and return the group's layout."""
        thread_group = self.get_thread_group(self.model)
        has_bits_in_memory = thread_group.is_binary and not thread_group.uses_registers
        word_count = thread_group.slice_length // WORD_BITS if has_bits_in_memory else 0
        student_count = len(self.block_spec.student_indices)
        self.args.vector_length = thread_group.vector_length
        self.args.bits = np.zeros((student_count, word_count, thread_group.thread_count), uint64)
        return thread_group


class GpuWeightsEngine(
    ExplicitEngine[VectorSliceArguments, VectorSliceState],
    _ThreadGroupEngine[VectorSliceArguments, VectorSliceState],
):
    """Simulates any model with fresh inputs on a GPU, with explicit vectors in float64."""

    arguments_type = VectorSliceArguments
    state_type = VectorSliceState
    cpu_engine = GeneralWeightsEngine

    @staticmethod
    def get_kernel_shape(model: Model, allows_skipping: bool) -> KernelShape:
        return GeneralWeightsEngine.get_kernel_shape(model, allows_skipping)

    @staticmethod
    def estimate_throughput(model: Model) -> tuple[float, int]:
        return GeneralWeightsEngine.estimate_throughput(model)

    @staticmethod
    def build_constants(step: StepGraph, shape: KernelShape) -> dict[str, object]:
        transfer = StudentTransfer(algebra.load_student, algebra.store_student)
        return build_general_constants(algebra, step, shape) | {"transfer": transfer}

    @staticmethod
    def get_component_bytes(shape: KernelShape) -> int:
        """Return the size of a float64 for each vector, plus a float32 for the input."""
        return 8 * shape.explicit_vector_count + 4

    def set_initial_vectors(self, axes: Array, weights: Array) -> None:
        """Store the axes, weights and auxiliary vectors in the device layout, with scratch."""
        args, thread_group = self.args, self.configure_thread_groups()
        student_count, length = len(axes), thread_group.vector_length
        vectors = append_auxiliary_vectors(self.model, axes, weights)
        args.vectors = thread_group.scatter_vectors(vectors, float64)
        input_row_count = 0 if thread_group.uses_registers else INPUT_ROW_COUNT
        args.inputs = np.zeros((student_count, input_row_count, length), float32)
        args.scratch = np.zeros((student_count, self.shape.vector_count, length))
        if self.shape.has_spectrum:
            variances = self.standard_deviations[None] ** 2
            args.variances = thread_group.scatter_vectors(variances, float32)

    def set_examples(self, examples: StoredExamples) -> None:
        """Never called, because a configuration with stored examples is rejected for a GPU."""
        raise NotImplementedError("the GPU engines do not support stored examples")

    def get_vectors(self) -> tuple[Array, Array]:
        """Return the axes and the students' own vectors, gathered from the device layout."""
        axis_count = self.model.axis_count
        device_vectors = self.args.vectors[:, : axis_count + self.shape.vector_count]
        vectors = self.get_thread_group(self.model).gather_vectors(device_vectors)
        return vectors[:, :axis_count], vectors[:, axis_count:]

    def rotate_axes(self, rotation: Array) -> None:
        """Apply `rotation`, [student, new axis, old axis], to the stored axes."""
        axes = self.args.vectors[:, : self.model.axis_count]
        axes[:] = rotation @ axes

    def get_tie_tolerance(self) -> Array:
        """Return each student's value of `step_state.get_tie_tolerance`, which the kernel uses."""
        norm, update_size = self.get_row(self.rows.norm), self.get_row(self.rows.last_update_size)
        return NORM_TIE_TOLERANCE * norm + UPDATE_TIE_TOLERANCE * update_size


class GpuBitPassEngine(BitPassEngine, _ThreadGroupEngine[BitSliceArguments, BitSliceState]):
    """Simulates one unit with binary inputs on a GPU, in the representation of the bit pass."""

    arguments_type = BitSliceArguments
    state_type = BitSliceState
    cpu_engine = BitPassEngine

    @staticmethod
    def supports_model(model: Model) -> bool:
        """Return whether the CPU's bit pass supports `model`, without drift and with N ≤ 2²⁴."""
        return (
            BitPassEngine.supports_model(model)
            and not model.step.has_name("drift")
            and model.parameters.n <= _MAX_EXACT_COUNT
        )

    @staticmethod
    def build_constants(step: StepGraph, shape: KernelShape) -> dict[str, object]:
        """Return the CPU bit pass's constants, with the GPU's training loop and transfer."""
        constants = BitPassEngine.build_constants(step, shape)
        routines = constants["routines"]
        assert isinstance(routines, EngineRoutines)
        return constants | {
            "routines": routines._replace(train_group=bit_steps.run_steps),
            "transfer": StudentTransfer(bit_steps.load_student, bit_steps.store_student),
        }

    @staticmethod
    def get_component_bytes(shape: KernelShape) -> int:
        """Return the size of a float32 for each of the two stored vectors, P and E."""
        return 8

    def set_stored_vectors(self, residual: Array, teacher: Array) -> None:
        """Store P and E, each [student, component], and the cluster axis C in the device layout."""
        thread_group = self.configure_thread_groups()
        vectors = np.stack([residual, teacher], axis=1)
        self.args.vectors = thread_group.scatter_vectors(vectors, float32)
        self.args.ones = thread_group.scatter_vectors(np.ones(thread_group.n), float32)

    def get_stored_vectors(self) -> Float32Array:
        """Return P and E as [student, RESIDUAL or TEACHER, component], from the device layout."""
        return self.get_thread_group(self.model).gather_vectors(self.args.vectors)
