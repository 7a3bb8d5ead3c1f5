"""The CPU engine that supports every model, by storing all vectors explicitly.

Its kernel runs the step of engines/step.py with the vector operations of algebra.py. This module is
the Python side: it allocates the arrays of `WeightsArguments`, chooses the initial precision, and
reads the vectors back. A vector's N components are the last ones of its zero-padded row.
"""

import numpy as np
from numpy import float32, float64

from ...arrays import Array, allocate_aligned_zeros
from ...kernels.lanes import KernelShape
from ...model.model import Model
from ...model.step import StepGraph
from ...resources import get_cpu_cache_bytes
from ..general import build_general_constants
from ..step_state import NORM_TIE_TOLERANCE, UPDATE_TIE_TOLERANCE
from . import algebra, inputs
from .algebra import WeightsArguments, WeightsState
from .examples import StoredExamples
from .explicit import ExplicitEngine
from .initialization import append_auxiliary_vectors

# The largest mini-batch whose sum has a relative rounding error below 10⁻⁵ in float32.
_MAX_FLOAT32_BATCH_SIZE = 4096
# The vectors of more students than this would not fit in the L1 cache.
_LANE_COUNT = 16
# A group's vectors may fill this fraction of the L1 cache or, if not even one student's fit there,
# a third of the L2 cache. The remainder is for the state record and other data.
_L1_CACHE_FRACTION = 0.9
_L2_CACHE_DIVISOR = 3
# The cost model of an update: a fixed cost, plus costs per component of the input and each vector.
_STEP_NANOSECONDS = 20
_INPUT_COMPONENT_NANOSECONDS = 0.2
_VECTOR_COMPONENT_NANOSECONDS = 0.05


class GeneralWeightsEngine(ExplicitEngine[WeightsArguments, WeightsState]):
    """Simulates any model on a CPU, with explicit vectors in float32 or float64."""

    arguments_type = WeightsArguments
    state_type = WeightsState

    @staticmethod
    def get_kernel_shape(model: Model, allows_skipping: bool) -> KernelShape:
        return KernelShape.from_model(model, _LANE_COUNT)._replace(
            stores_examples=model.stores_examples,
            has_binary_inputs=model.parameters.inputs == "binary" and not model.data,
            has_spectrum=bool(model.parameters.spectrum),
        )

    @staticmethod
    def build_constants(step: StepGraph, shape: KernelShape) -> dict[str, object]:
        return build_general_constants(algebra, step, shape)

    @staticmethod
    def estimate_throughput(model: Model) -> tuple[float, int]:
        """Return the nanoseconds per update, and the largest group size that fits in cache."""
        n = model.parameters.n
        vector_count = KernelShape.from_model(model, _LANE_COUNT).explicit_vector_count
        # A student's vectors and its input, in float32.
        student_bytes = 4 * inputs.get_padded_length(n) * (1 + vector_count)
        group_size = (
            int(_L1_CACHE_FRACTION * get_cpu_cache_bytes(1)) // student_bytes
            or get_cpu_cache_bytes(2) // _L2_CACHE_DIVISOR // student_bytes
            or 1
        )
        per_component = _INPUT_COMPONENT_NANOSECONDS + _VECTOR_COMPONENT_NANOSECONDS * vector_count
        inputs_per_step = 2 if model.step.has_name("drift") else 1
        return _STEP_NANOSECONDS + n * per_component * inputs_per_step, min(_LANE_COUNT, group_size)

    def set_initial_vectors(self, axes: Array, weights: Array) -> None:
        """Store the axes, weights and auxiliary vectors in both precisions, with scratch."""
        args, n = self.args, self.model.parameters.n
        length = inputs.get_padded_length(n)
        vectors = append_auxiliary_vectors(self.model, axes, weights)
        args.vectors = allocate_aligned_zeros((*vectors.shape[:2], length), float64)
        args.vectors32 = allocate_aligned_zeros(args.vectors.shape, float32)
        args.vectors[..., -n:] = args.vectors32[..., -n:] = vectors
        args.inputs = allocate_aligned_zeros((self.block_spec.group_size + 1, length), float32)
        args.scratch = allocate_aligned_zeros((self.shape.vector_count, length), float64)
        args.variances = allocate_aligned_zeros((length,), float32)
        args.variances[-n:] = self.standard_deviations**2 if self.shape.has_spectrum else 1
        self.rows.uses_float32[...] = not self._requires_float64()

    def _requires_float64(self) -> bool:
        """Return whether float32 is too imprecise for this model from the first step on."""
        model = self.model
        has_exact_ties = (
            self.shape.has_binary_inputs
            or (model.data and model.data.has_integer_inputs)
            or model.step.reads_any("argmax_index")
        )
        has_small_increments = (
            model.step.has_name("drift")  # the teacher rotates by a tiny angle in each step
            or self.shape.vectors_per_unit > 1  # tiny multiples of vectors are added to each other
            or model.parameters.batch > _MAX_FLOAT32_BATCH_SIZE
        )
        return bool(has_exact_ties or has_small_increments)

    def set_examples(self, examples: StoredExamples) -> None:
        """Pass the stored float32 inputs to the kernel. A data file's form one shared set."""
        stored_inputs = examples.inputs.view(float32)
        self.args.examples = stored_inputs[None] if self.model.data else stored_inputs

    def get_vectors(self) -> tuple[Array, Array]:
        """Return the axes, and each student's own vectors from whichever precision is current."""
        args, n, axis_count = self.args, self.model.parameters.n, self.model.axis_count
        unit_rows = slice(axis_count, axis_count + self.shape.vector_count)
        uses_float32 = self.get_row(self.rows.uses_float32)[:, None, None]
        unit_vectors = np.where(
            uses_float32, args.vectors32[:, unit_rows, -n:], args.vectors[:, unit_rows, -n:]
        )
        return args.vectors[:, :axis_count, -n:], unit_vectors

    def rotate_axes(self, rotation: Array) -> None:
        """Apply `rotation`, [student, new axis, old axis], to the axes in both precisions."""
        axes = self.args.vectors[:, : self.model.axis_count]
        axes[:] = self.args.vectors32[:, : self.model.axis_count] = rotation @ axes

    def get_tie_tolerance(self) -> Array:
        """Return each student's value of `step_state.get_tie_tolerance`, which the kernel uses."""
        norm, update_size = self.get_row(self.rows.norm), self.get_row(self.rows.last_update_size)
        return NORM_TIE_TOLERANCE * norm + UPDATE_TIE_TOLERANCE * update_size
