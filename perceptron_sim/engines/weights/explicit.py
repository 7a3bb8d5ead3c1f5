"""The base class of the explicit-weight engines: initialization, and errors that need the vectors.

`Engine` computes errors after the run, from the recorded overlaps. That is not possible for two
classes of errors, which are called *counted* because they are averaged over actual inputs:

- the training error on stored examples, and the test error on a data file;
- the generalization error with binary inputs, from the α at which the Gaussian approximation of the
  fields becomes inaccurate (see metrics/validity.py).

For those, `ExplicitEngine` pauses the kernel at each recorded step, reads the vectors and stores
the errors as [student, α]. `compute_errors` merges them with the errors from the overlaps.
"""

from abc import ABC, abstractmethod
from collections.abc import Callable, Hashable
from functools import cached_property, partial
from typing import ClassVar, TypeVar

import numpy as np
from numpy.typing import NDArray

from ...arrays import Array, allocate_aligned_zeros
from ...metrics import counting, gaussian, validity
from ...model.geometry import compute_teacher_factor
from ...model.model import Model
from ...model.order_parameters import OrderParameters
from ...model.spectrum import compute_input_variances
from ...model.state_transform import StateTransform, compute_auxiliary_errors
from ..engine import Engine, StudentCosts, estimate_base_costs
from . import inputs, products
from .examples import StoredExamples, estimate_stored_bytes
from .explicit_state import EXAMPLE_ORDERS, ExplicitArguments, ExplicitState
from .initialization import draw_initial_vectors

_ArgumentsT = TypeVar("_ArgumentsT", bound=ExplicitArguments)
_StateT = TypeVar("_StateT", bound=ExplicitState)

_COUNTED_ERROR_NAMES = ("eps_g", "eps_p", "eps_t")
# Memory per vector component: a float64, a float32 and the temporaries of the initialization.
_BYTES_PER_COMPONENT = 40
# The cost model of recording one student at one α: a fixed cost, plus a cost per product of a
# weight and a component of a stored example.
_RECORD_NANOSECONDS = 50
_STORED_COMPONENT_NANOSECONDS = 0.03
# The Python overhead of counting the errors of a whole student block at one α.
_COUNTING_OVERHEAD_NANOSECONDS = 1e6
# A student block has at least this many units in all, which share each pass over a data file.
_UNITS_PER_FILE_PASS = 32
# Saved weights are scaled by at most 2^±400. That keeps them finite, and so keeps their direction.
_MAX_SAVED_EXPONENT = 400


class ExplicitEngine(Engine[_ArgumentsT, _StateT], ABC):
    """An engine that stores N-vectors. A subclass defines their layout in the kernel's memory."""

    title = "the weights engine"
    generator_count = 1 + inputs.STREAM_COUNT  # one for the noise, and the streams for inputs
    packs_examples: ClassVar[bool] = False  # whether stored binary inputs are packed as bits

    examples: StoredExamples | None  # None if every example is drawn fresh

    @staticmethod
    @abstractmethod
    def estimate_throughput(model: Model) -> tuple[float, int]:
        """Return the approximate nanoseconds per update of one student, and the best group size."""

    @abstractmethod
    def set_initial_vectors(self, axes: Array, weights: Array) -> None:
        """Store the vectors at α = 0 in the kernel's layout, and allocate its scratch arrays.

        Args:
            axes: [student, axis, component], orthogonal and of length √N.
            weights: Each unit's J, as [student, unit, component].
        """

    @abstractmethod
    def set_examples(self, examples: StoredExamples) -> None:
        """Pass the inputs of `examples` to the kernel.

        This is called after `set_initial_vectors`, and only if the model stores examples.
        """

    @abstractmethod
    def get_vectors(self) -> tuple[Array, Array]:
        """Return the current axes and the students' own vectors, in float64 and without padding.

        Returns:
            The axes as [student, axis, component], and each unit's J followed by the auxiliary
            vectors as [student, vector, component]. The factor 2^exponent is not applied, and under
            an input spectrum the components are multiplied by `standard_deviations`.
        """

    @abstractmethod
    def get_tie_tolerance(self) -> Array:
        """Return, for each student, the magnitude below which a field is rounding error on 0."""

    @classmethod
    def estimate_costs(cls, model: Model) -> StudentCosts:
        """Return the costs of one student, including its vectors, examples and counted errors."""
        n, unit_count = model.parameters.n, model.parameters.units
        costs = estimate_base_costs(model, *cls.estimate_throughput(model))
        vector_count = cls.get_kernel_shape(model, False).explicit_vector_count
        vector_bytes = _BYTES_PER_COMPONENT * inputs.get_padded_length(n) * vector_count
        example_bytes = estimate_stored_bytes(model, cls.packs_examples)
        counting_time = counting.estimate_nanoseconds(model) if _is_always_counted(model) else 0
        stored_time = _STORED_COMPONENT_NANOSECONDS * model.stored_example_count * n * unit_count
        return costs._replace(
            record_nanoseconds=_RECORD_NANOSECONDS + counting_time + stored_time,
            memory_bytes=costs.memory_bytes + vector_bytes + example_bytes,
            overhead_nanoseconds=_COUNTING_OVERHEAD_NANOSECONDS if counting_time else 0.0,
            min_block_size=max(1, _UNITS_PER_FILE_PASS // unit_count) if model.data else 1,
        )

    @classmethod
    def get_compatibility_key(cls, model: Model) -> Hashable:
        """Return a key that must be equal for models in one student block, including the inputs."""
        return (
            super().get_compatibility_key(model),
            model.data,
            model.stored_example_count,
            validity.get_counting_start_alpha(model),
            model.mixture.is_mirror_pair,
            model.parameters.spectrum,
            model.parameters.teacher_spectrum,
            model.parameters.order,
        )

    @classmethod
    def compile_helpers(cls, model: Model) -> None:
        """Load the kernels that the initialization and the counted errors of `model` will need."""
        inputs.load_input_kernel()
        if model.stores_examples:
            products.compile_kernels(model, cls.packs_examples)
        if _is_always_counted(model):
            counting.compile_kernel(model)

    def initialize_students(self, generators: NDArray[np.uint64]) -> None:
        """Seed the input streams, and draw the vectors at α = 0 and any stored examples.

        Args:
            generators: Generator states as [student, state word, generator]. Generator 0 is for the
                noise, and the others become the input streams.
        """
        streams_shape = len(generators), inputs.STREAM_ROW_COUNT, inputs.STREAM_COUNT
        self.args.streams = allocate_aligned_zeros(streams_shape, np.uint64)
        self.args.streams[:, : inputs.GENERATOR_ROW_COUNT] = generators[:, :, 1:]
        component_mean = self.get_parameter_values("rho") / np.sqrt(self.model.parameters.n)
        self.set_row(self.rows.minority_probability, (1 - component_mean) / 2)
        axes, weights = draw_initial_vectors(self.block_spec, self.args.streams)
        self.set_initial_vectors(axes, weights)
        self.examples = None
        if self.model.stores_examples:
            self._initialize_examples(axes)
        self._record_counted_errors()

    def _initialize_examples(self, axes: Array) -> None:
        """Create the stored examples for the teachers on `axes`, and pass them to the kernel."""
        order = self.model.parameters.order
        self.examples = StoredExamples(self.block_spec, axes, self.packs_examples)
        self.args.example_metadata = self.examples.metadata
        self.args.order_index = EXAMPLE_ORDERS.index(order)
        if order == "shuffled":
            identity = np.arange(self.model.stored_example_count, dtype=np.int32)
            self.args.permutations = np.tile(identity, (len(axes), 1))
        self.set_examples(self.examples)

    def allocate_outputs(self, with_errors: bool = True) -> None:
        """Allocate the recorded arrays and, if `with_errors` is set, those for counted errors."""
        super().allocate_outputs()
        model, record_steps = self.model, self.block_spec.record_steps
        # For each recorded step: whether ε_g is counted, and whether any error needs the vectors.
        self._is_counted = record_steps >= _get_counting_start_step(model)
        self._needs_vectors = (self._is_counted | model.stores_examples) & with_errors
        column_count = len(record_steps) if self._needs_vectors.any() else 0
        nans = np.full((len(self.block_spec.student_indices), column_count), np.nan)
        self._counted_errors = {name: nans.copy() for name in _COUNTED_ERROR_NAMES}
        # With a stub for ε_g, this gives NaN arrays with the auxiliary errors' names and shapes.
        self._counted_errors |= self._compute_auxiliary_errors(np.zeros(1), lambda _: nans.copy())

    @cached_property
    def standard_deviations(self) -> Array:
        """The standard deviation of each input component under the model's spectrum."""
        return np.sqrt(compute_input_variances(self.model))

    def get_checkpoint_arrays(self) -> dict[str, NDArray[np.generic]]:
        """Return the arrays that a checkpoint saves, including the errors counted so far."""
        counted = {f"counted.{name}": errors for name, errors in self._counted_errors.items()}
        return super().get_checkpoint_arrays() | counted

    def advance_students(self, step_count: int) -> None:
        """Take up to `step_count` steps. If errors are counted, stop at the next recorded step."""
        if self._needs_vectors.any():
            record_steps = self.block_spec.record_steps
            next_record_step = record_steps[record_steps.searchsorted(self.example_index, "right")]
            step_count = min(step_count, int(next_record_step) - self.example_index)
        super().advance_students(step_count)
        self._record_counted_errors()

    def record_current_step(self) -> None:
        super().record_current_step()
        self._record_counted_errors()

    @np.errstate(all="ignore")
    def _record_counted_errors(self) -> None:
        """If the current step is recorded and its errors need the vectors, count and store them."""
        is_current = self.block_spec.record_steps == self.example_index
        if not self._needs_vectors[is_current].any():
            return
        self.fetch_arrays()
        stage = int(self.get_recorded_stages()[is_current][0])
        count_errors = partial(self._count_student_errors, *self.get_vectors(), stage)
        # Each entry is [student, α], with a single α.
        errors = dict(
            zip(_COUNTED_ERROR_NAMES, count_errors(StateTransform())[:, :, None], strict=True)
        )
        if self._is_counted[is_current].any():
            alphas = np.array([self.example_index / self.model.parameters.n])
            errors |= self._compute_auxiliary_errors(
                alphas, lambda transform: count_errors(transform)[0, :, None]
            )
        for name, values in errors.items():
            self._counted_errors[name][:, is_current] = values

    def _compute_auxiliary_errors(
        self, alphas: Array, compute_eps_g: Callable[[StateTransform], Array]
    ) -> dict[str, Array]:
        """Return the errors that parts add, such as that of the averaged student, at `alphas`.

        `compute_eps_g` returns ε_g as [student, α] for the students under a given transform.
        """
        return compute_auxiliary_errors(
            self.block_spec.models, self.block_spec.model_indices, alphas, compute_eps_g
        )

    def _count_student_errors(
        self, axes: Array, unit_vectors: Array, stage: int, transform: StateTransform
    ) -> Array:
        """Count the errors of the current students, after applying `transform` to them.

        Args:
            axes, unit_vectors: The result of `get_vectors`.
            stage: The current stage of the schedule.

        Returns:
            [(ε_g, ε_p, ε_t), student], with NaN for each error that is not counted at this step.
        """
        spec = self.block_spec
        students = self._transform_students(axes, unit_vectors, transform)
        if self.examples:
            errors = self.examples.compute_errors(students)
        else:
            errors = np.full((len(_COUNTED_ERROR_NAMES), len(unit_vectors)), np.nan)
        if self.example_index >= _get_counting_start_step(self.model) and not self.model.data:
            # The keys give a student the same test inputs at every α. With new inputs each time, a
            # first-passage time would be triggered early by a fluctuation of the count.
            errors[:2] = counting.count_errors(
                spec.models, spec.model_indices, stage, self.estimator_keys, students
            )
        return errors

    def _transform_students(
        self, axes: Array, unit_vectors: Array, transform: StateTransform
    ) -> counting.StudentParameters:
        """Return the axes, weights, biases and rule states of the students under `transform`."""
        # A transform expects a dimension for α after that for students. It has length 1 here.
        bias, rule_state = transform.transform_scalars(
            self.model,
            self.get_row(self.rows.bias)[:, None],
            self.get_row(self.rows.state)[:, None],
        )
        if transform.rotation is not None:
            axes = (transform.rotation @ axes[:, None])[:, 0]
        weights = transform.transform_vectors(self.model, unit_vectors[:, None])
        return counting.StudentParameters(
            axes, weights[:, 0], bias[:, 0], rule_state[:, 0], self.get_tie_tolerance()
        )

    def compute_errors(self, students: OrderParameters) -> dict[str, Array]:
        """Return each error as [student, α, …]: counted where available, else from `students`.

        The result includes the training error `eps_t` if examples are stored. With binary inputs it
        may include `eps_gap`, which is ε_g minus its Gaussian form at the same overlaps.
        """
        counted, spec = self._counted_errors, self.block_spec
        errors = {} if self._is_counted.all() else super().compute_errors(students)
        if self._is_counted.any():
            for name in counted.keys() - {"eps_t"}:
                errors[name] = np.array(errors.get(name, counted[name]))
                errors[name][:, self._is_counted] = counted[name][:, self._is_counted]
        if validity.has_error_gap(self.model, spec.record_steps[-1] / self.model.parameters.n):
            gaussian_errors = gaussian.compute_student_errors(
                spec.models,
                spec.model_indices,
                self.get_recorded_stages(),
                students.select_weights(),
                self.estimator_keys,
                correct_binary_variance=False,
            )
            errors["eps_gap"] = errors["eps_g"] - gaussian_errors.eps_g
        if self.examples:
            errors["eps_t"] = counted["eps_t"]
        return errors

    def get_weights(self) -> dict[str, Array]:
        """Return the teacher B and the weights J as [student, unit, component].

        The rescaling of scale-free rules and the factor of an input spectrum are undone. A failed
        student's weights are NaN, and the teacher is omitted if the model has none.
        """
        axes, unit_vectors = self.get_vectors()
        spec = self.block_spec
        # The components of the teacher units on the leading axes, as [student, unit, axis].
        teacher_factors = np.array([*map(compute_teacher_factor, spec.models)])[spec.model_indices]
        exponent = self.get_row(self.rows.exponent).clip(-_MAX_SAVED_EXPONENT, _MAX_SAVED_EXPONENT)
        scale = np.where(self.get_failure_steps(), np.nan, 2.0**exponent)[:, None, None]
        outputs = {
            "teacher": teacher_factors @ axes[:, : teacher_factors.shape[1]],
            "weights": unit_vectors[:, : self.shape.unit_count] * scale,
        }
        spectrum_factor = 1 / self.standard_deviations if self.model.has_spectrum else 1.0
        return {name: array * spectrum_factor for name, array in outputs.items() if array.size}


def _get_counting_start_step(model: Model) -> float:
    """Return the number of examples from which ε_g is counted, or infinity if it never is."""
    return validity.get_counting_start_alpha(model) * model.parameters.n


def _is_always_counted(model: Model) -> bool:
    """Return whether the errors of `model` are counted on fresh binary inputs at every α."""
    return not (validity.get_counting_start_alpha(model) or model.data)
