"""The bit pass: the fast CPU engine for one unit with binary inputs.

It keeps inputs packed as bits, and takes four steps per sweep over a student's float32 vectors.
This module is the Python side, which converts between ordinary vectors and the representation that
bit_state.py defines. The kernel is in bit_steps.py, bit_sweep.py and bit_maintenance.py.
"""

import math

import numpy as np
from numpy import float32, uint32

from ...arrays import Array, allocate_aligned_zeros
from ...jit.machine import is_jit_disabled
from ...kernels.lanes import KernelShape
from ...model.model import Model
from ...model.step import StepGraph
from ...resources import get_cpu_cache_bytes
from .. import driver, single_unit
from ..state import EngineRoutines
from . import bit_steps, inputs
from .bit_state import (
    C_COEFFICIENT,
    E_COEFFICIENT,
    INPUT_BUFFER_INDEX,
    INPUTS_PER_SWEEP,
    MIN_RELATIVE_SCALE2,
    MIN_SCALE2,
    RESIDUAL,
    SCALE_TIE_TOLERANCE,
    TEACHER,
    UPDATE_TIE_TOLERANCE,
    BitPassArguments,
    BitPassState,
)
from .examples import StoredExamples
from .explicit import ExplicitEngine
from .explicit_state import TEACHER_PRODUCT_COLUMN
from .products import compute_float32_products

_LANE_COUNT = 32
# The range of drift/N within which a float32 teacher can follow the rotation of each step.
_MIN_DRIFT_PER_STEP = 1e-10
_MAX_DRIFT_PER_STEP = 0.02
# The memory that a sweep touches, per component: P and E in float32, and the buffers of bits.
_BYTES_PER_COMPONENT = 10
# The cost model of an update: a fixed cost, plus a cost per component.
_STEP_NANOSECONDS = 8
_COMPONENT_NANOSECONDS = 0.02


class BitPassEngine(ExplicitEngine[BitPassArguments, BitPassState]):
    """Simulates one unit with binary inputs, using a residual vector P and a teacher vector E."""

    title = "the weights engine for one unit"
    arguments_type = BitPassArguments
    state_type = BitPassState
    packs_examples = True

    @staticmethod
    def supports_model(model: Model) -> bool:
        """Return whether `model` has one unit, generated binary inputs and a representable teacher.

        The limits of `single_unit.supports_model` on axes, clusters and effects also apply. The
        kernel uses SIMD intrinsics, so it is unavailable when compilation is disabled.
        """
        drifts = model.get_schedule_values("drift")
        can_follow_drift = all(
            _MIN_DRIFT_PER_STEP < drift / model.parameters.n < _MAX_DRIFT_PER_STEP
            for drift in drifts
            if drift
        )
        return (
            model.parameters.inputs == "binary"
            and not model.data
            and model.parameters.tasks == 1  # only one teacher vector is stored
            and single_unit.supports_model(model)
            and can_follow_drift
            and not is_jit_disabled()
        )

    @staticmethod
    def get_kernel_shape(model: Model, allows_skipping: bool) -> KernelShape:
        return KernelShape.from_model(model, _LANE_COUNT)._replace(
            stores_examples=model.stores_examples,
            has_binary_inputs=True,
            input_block_size=INPUTS_PER_SWEEP,
        )

    @staticmethod
    def build_constants(step: StepGraph, shape: KernelShape) -> dict[str, object]:
        routines = EngineRoutines[BitPassArguments, BitPassState](
            advance_group=driver.train_with_checks,
            train_group=bit_steps.run_steps,
            measure_norms=single_unit.measure_norms,
            measure_overlaps=single_unit.measure_overlaps,
            scale_vectors=bit_steps.scale_vectors,
        )
        return {"routines": routines, "quantities": single_unit.compose_quantities(step, shape)}

    @staticmethod
    def estimate_throughput(model: Model) -> tuple[float, int]:
        """Return the nanoseconds per update, and the group size that fills half the L2 cache."""
        n = model.parameters.n
        student_bytes = _BYTES_PER_COMPONENT * inputs.get_padded_length(n)
        group_size = max(1, min(_LANE_COUNT, get_cpu_cache_bytes(2) // 2 // student_bytes))
        # Biased bits, or the second input of a step under drift, about double the work.
        cost_factor = 2 if model.mixture.is_clustered or model.step.has_name("drift") else 1
        return _STEP_NANOSECONDS + n * _COMPONENT_NANOSECONDS * cost_factor, group_size

    def set_initial_vectors(self, axes: Array, weights: Array) -> None:
        """Decompose the initial `axes` and `weights` into the representation of bit_state.py."""
        # Axis 0 is B = sine · E + η · C, and axis 1 completes the rotation of (E, C).
        eta = self.get_parameter_values("eta")
        sine = np.sqrt(1 - eta * eta)
        rotation = np.array([[sine, eta], [-eta, sine]]).transpose(2, 0, 1)
        axis_coefficients = rotation[:, : self.model.axis_count]  # [student, axis, E or C]
        teacher = (axis_coefficients[..., E_COEFFICIENT, None] * axes).sum(axis=1)

        axis_components = (axes * weights).mean(axis=2)
        residual = weights[:, 0] - (axis_components[..., None] * axes).sum(axis=1)
        residual_norm2 = (residual * residual).mean(axis=1)
        relative_bound = MIN_RELATIVE_SCALE2 * (axis_components * axis_components).sum(axis=1)
        scale = np.sqrt(np.maximum(residual_norm2, np.maximum(relative_bound, MIN_SCALE2)))

        self.set_stored_vectors(residual / scale[:, None], teacher)
        self.set_row(self.rows.axis_components, axis_components[:, None])
        self.set_row(self.rows.axis_offsets, axis_components)
        self.set_row(self.rows.residual_norm2, residual_norm2)
        self.set_row(self.rows.scale, scale)
        self.set_row(self.rows.axis_coefficients, axis_coefficients)
        self.rows.teacher_scale[...] = 1

    def set_stored_vectors(self, residual: Array, teacher: Array) -> None:
        """Store the vectors P and E, each [student, component], and allocate the buffers."""
        args, n, student_count = self.args, self.model.parameters.n, len(residual)
        length = inputs.get_padded_length(n)
        args.vectors = allocate_aligned_zeros((student_count, 2, length), float32)
        args.vectors[:, RESIDUAL, -n:] = residual
        args.vectors[:, TEACHER, -n:] = teacher
        word_count = inputs.count_chunks(length) * inputs.CHUNK_WORDS
        buffers_shape = student_count, INPUT_BUFFER_INDEX + 1, INPUTS_PER_SWEEP, word_count
        args.buffers = allocate_aligned_zeros(buffers_shape, uint32)
        args.ones, args.scratch = allocate_aligned_zeros((2, length), float32)
        args.ones[-n:] = 1
        args.component_mask = allocate_aligned_zeros((word_count,), uint32)
        args.component_mask[:] = inputs.pack_signs(np.ones((1, n), bool))[0]

    def get_stored_vectors(self) -> inputs.Float32Array:
        """Return the vectors P and E as [student, RESIDUAL or TEACHER, component], unpadded."""
        return self.args.vectors[..., -self.model.parameters.n :]

    def set_examples(self, examples: StoredExamples) -> None:
        """Pass the packed inputs to the kernel, and precompute their products with the vector E.

        With those products in the examples' metadata, a sweep does only half of its arithmetic.
        """
        self.args.examples = examples.inputs.view(uint32)
        teachers = self.args.vectors[:, TEACHER, None].astype(float)
        products = compute_float32_products(examples.inputs, teachers)
        examples.metadata[..., TEACHER_PRODUCT_COLUMN] = products[:, 0]

    def get_vectors(self) -> tuple[Array, Array]:
        """Reconstruct the axes and J from the formulas of bit_state.py, with pending updates."""
        rows, vectors = self.rows, self.get_stored_vectors()
        teacher = vectors[:, TEACHER, None].astype(float)
        if self.model.mixture.is_mirror_pair:
            # Remove float32's rounding from E·C, so that the input C is a tie as in the kernel.
            teacher -= teacher.mean(axis=2, keepdims=True)
        coefficients = self.get_row(rows.axis_coefficients)
        axes = coefficients[..., E_COEFFICIENT, None] * teacher
        axes += coefficients[..., C_COEFFICIENT, None]
        weights = self.get_row(rows.scale)[:, None] * vectors[:, RESIDUAL]
        weights += (self.get_row(rows.axis_offsets)[..., None] * axes).sum(1)
        weights += self._sum_block_inputs(self.get_row(rows.pending_updates))
        if self.model.step.has_name("drift"):
            axes *= self.get_row(rows.teacher_scale)[:, None, None]
            axes[:, 0] += self._sum_block_inputs(self.get_row(rows.teacher_updates))
        # Where the overlaps say that J is exactly 0, the vectors hold only rounding error.
        has_axis_components = self.get_row(rows.axis_components)[:, 0].any(axis=1)
        is_zero = (self.get_row(rows.residual_norm2) == 0) & ~has_axis_components
        return axes, np.where(is_zero[:, None], 0.0, weights)[:, None]

    def _sum_block_inputs(self, coefficients: Array) -> Array | float:
        """Return √N Σ_j coefficients[student, j] · ξ_j over each student's current input block.

        The result is [student, component], or the scalar 0 if all coefficients are 0.
        """
        if not coefficients.any():
            return 0.0
        n, student_count = self.model.parameters.n, len(coefficients)
        if self.examples:
            example_indices = self.get_row(self.rows.current_example_indices)
            bits = self.args.examples[np.arange(student_count)[:, None], example_indices]
        else:
            bits = self.args.buffers[:, INPUT_BUFFER_INDEX]
        bit_rows = np.ascontiguousarray(bits).reshape(student_count * INPUTS_PER_SWEEP, -1)
        xi = inputs.unpack_examples(bit_rows, n).reshape(student_count, INPUTS_PER_SWEEP, -1)
        return np.asarray(np.einsum("sj,sjn->sn", math.sqrt(n) * coefficients, xi[..., -n:]))

    def get_tie_tolerance(self) -> Array:
        """Return each student's bound on float32 rounding. A smaller |field| counts as a tie."""
        scale, update_size = self.get_row(self.rows.scale), self.get_row(self.rows.last_update_size)
        return SCALE_TIE_TOLERANCE * scale + UPDATE_TIE_TOLERANCE * update_size
