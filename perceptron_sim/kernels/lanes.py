"""The memory shared by Python and the kernels: one record per group of students.

The students of a group advance together. In the group's record every quantity is a row, with one
element (a lane) per student. Constants are rows too, so the students of a group may belong to
different points of a sweep. Kernels name the record `state`, a lane `i`, a unit `k` and an axis
`f`.
"""

from collections.abc import Sequence
from typing import Annotated, ClassVar, NamedTuple, TypeVar

import numpy as np
from numpy.typing import ArrayLike, NDArray

from ..arrays import Indices, round_up_to_multiple
from ..jit.machine import get_register_lane_count, is_jit_disabled
from ..jit.records import Record, RecordArray, Row
from ..model.geometry import (
    compute_teacher_directions,
    compute_teacher_scalars,
    has_correlated_teacher,
)
from ..model.model import Model
from ..model.step import NAMED_CONSTANTS, StepGraph


class KernelShape(NamedTuple):
    """The dimensions and flags of a kernel's records, which are link-time constants.

    Parameter values are not part of the shape, so one specialised kernel serves all of them.
    """

    lane_count: int  # Lanes per record.
    state_count: int  # State variables per unit.
    constant_count: int  # Rows of `LaneRecord.constants`.
    max_user_arguments: int  # Rows for the arguments of a failed user-defined function.
    unit_count: int = 1  # K
    vectors_per_unit: int = 1  # The weight vector J, and any vectors that parts add.
    batched_unit_count: int = 0  # K if each unit accumulates updates over a mini-batch, else 0.
    teacher_unit_count: int = 0  # M
    teacher_scalar_count: int = 0  # Scalars that parts add to each teacher unit.
    correlated_unit_count: int = 0  # M if teacher units may differ from the axes, else 0.
    axis_count: int = 0  # F
    cluster_count: int = 0  # 0 without clusters. A mirror-symmetric pair counts as 1.
    is_labelled: bool = False  # Whether targets come with the inputs instead of from a teacher.
    stores_examples: bool = False  # Whether examples are stored, with their labels.
    has_binary_inputs: bool = False
    has_spectrum: bool = False  # Whether the input covariance has a non-trivial spectrum.
    uses_skipping: bool = False  # Whether examples outside the rule's window are skipped.
    input_block_size: int = 1  # Inputs processed in one pass over the explicit vectors.
    thread_group_size: int = 0  # GPU threads per student, or 0 on a CPU.
    thread_slice_size: int = 0  # Components of each vector in one GPU thread's registers.
    integrand_count: int = 0  # Integrands that a quadrature evaluates together.

    @classmethod
    def from_step(cls, step: StepGraph, lane_count: int) -> "KernelShape":
        """Return the shape of a kernel that evaluates quantities of `step` without students."""
        argument_counts = [len(definition.arguments) for definition in step.user_definitions]
        return cls(
            lane_count=lane_count,
            state_count=len(step.states),
            constant_count=len(step.packed_constant_names),
            max_user_arguments=max(argument_counts, default=0),
        )

    @classmethod
    def from_model(
        cls, model: Model, lane_count: int, step: StepGraph | None = None
    ) -> "KernelShape":
        """Return the shape of a kernel for students of `model`. `step` defaults to the model's."""
        step = step or model.step
        unit_count = model.parameters.units
        teacher_unit_count = model.parameters.teacher_units
        if model.is_mirror_symmetric:
            cluster_count = 1
        else:
            cluster_count = len(model.mixture.clusters) if model.mixture.is_clustered else 0
        return cls.from_step(step, lane_count)._replace(
            unit_count=unit_count,
            vectors_per_unit=len(step.vector_names),
            batched_unit_count=unit_count if step.has_name("batch") else 0,
            teacher_unit_count=teacher_unit_count,
            teacher_scalar_count=len(step.teacher_scalars),
            correlated_unit_count=teacher_unit_count if has_correlated_teacher(model) else 0,
            axis_count=model.axis_count,
            cluster_count=cluster_count,
            is_labelled=model.has_labelled_inputs,
        )

    @property
    def vector_count(self) -> int:
        """W, the number of a student's vectors. Vector v of unit k is number v·K + k."""
        return self.unit_count * self.vectors_per_unit

    @property
    def vector_pair_count(self) -> int:
        """The number of ordered pairs of one unit's vectors."""
        return self.vectors_per_unit**2

    @property
    def scalar_count(self) -> int:
        """The number of scalars per unit: its bias and its state variables."""
        return 1 + self.state_count

    @property
    def explicit_vector_count(self) -> int:
        """The number of N-vectors per student: F axes, W vectors and the mini-batch sums."""
        return self.axis_count + self.vector_count + self.batched_unit_count

    @property
    def normal_count(self) -> int:
        """Normal variates per example on the overlap chain: F + W + 1 (for χ²), rounded to even."""
        return round_up_to_multiple(self.axis_count + self.vector_count + 1, 2)

    @property
    def normal_pair_count(self) -> int:
        return self.normal_count // 2

    @property
    def lane_multiple(self) -> int:
        """The multiple in which lanes are processed, so that none runs in a slow scalar loop."""
        return 1 if is_jit_disabled() or self.lane_count == 1 else get_register_lane_count()

    @property
    def float32_lane_multiple(self) -> int:
        """The multiple in which lanes of float32 are processed."""
        return 1 if is_jit_disabled() or self.lane_count == 1 else 2 * get_register_lane_count()


class LaneRecord(Record):
    """The fields common to all kernels of a model: constants, clusters and the rule's state."""

    shape: ClassVar[KernelShape]

    # The NAMED_CONSTANTS of model/step.py, which kernels read by name.
    lam: Row
    sigma: Row
    omega: Row
    omega_sine: Row
    drift: Row
    drift_cosine: Row
    drift_sine: Row
    bias_rate: Row
    units: Row
    constants: Annotated[Row, "constant_count"]  # Ordered as StepGraph.packed_constant_names.

    cluster_centre: Annotated[Row, "cluster_count", "axis_count"]
    cluster_spread: Annotated[Row, "cluster_count"]
    cluster_probability: Annotated[Row, "cluster_count"]
    cluster_cdf_before: Annotated[Row, "cluster_count"]  # Sum over the preceding clusters.
    cluster_target: Annotated[Row, "cluster_count"]

    teacher_scalars: Annotated[Row, "teacher_scalar_count", "teacher_unit_count"]
    # Indexed by [teacher unit, axis, lane].
    teacher_direction: Annotated[Row, "correlated_unit_count", "correlated_unit_count"]

    state: Annotated[Row, "state_count", "unit_count"]
    fault: Row  # 1 + the index of the first user-defined function that failed, or 0.
    fault_arguments: Annotated[Row, "max_user_arguments"]  # The arguments of the failed call.


LaneRecordT = TypeVar("LaneRecordT", bound=LaneRecord)


class LaneGroups(RecordArray[LaneRecordT]):
    """One record per group. Lane i of group g simulates `models[model_indices[g, i]]`.

    By default there is one group, all of whose lanes simulate `models[0]`.
    """

    def __init__(
        self,
        record_class: type[LaneRecordT],
        step: StepGraph,
        shape: KernelShape,
        models: Sequence[Model],
        model_indices: Indices | None = None,
    ) -> None:
        if model_indices is None:
            model_indices = np.zeros((1, shape.lane_count), np.intp)
        self.model_indices = model_indices
        super().__init__(record_class, shape, len(self.model_indices))
        self.step, self.models = step, models
        self.stage = -1  # No stage's constants are loaded yet.
        if shape.cluster_count:
            self._fill_clusters(shape.cluster_count)
        if shape.teacher_scalar_count:
            scalars = [compute_teacher_scalars(model, step) for model in models]
            self.fill_row(self.all_records.teacher_scalars, scalars)
        if shape.correlated_unit_count:
            directions = [compute_teacher_directions(model) for model in models]
            self.fill_row(self.all_records.teacher_direction, directions)

    def _fill_clusters(self, cluster_count: int) -> None:
        """Fill the cluster rows from the first `cluster_count` clusters of each model."""
        mixtures = [model.mixture.clusters[:cluster_count] for model in self.models]
        centres = [[cluster.centre for cluster in clusters] for clusters in mixtures]
        spreads = [[cluster.spread for cluster in clusters] for clusters in mixtures]
        targets = [model.cluster_targets[:cluster_count] for model in self.models]
        probabilities = np.array(
            [[cluster.weight for cluster in clusters] for clusters in mixtures]
        )
        if cluster_count == 1:  # It may represent a mirror-symmetric pair.
            probabilities = np.ones_like(probabilities)
        rows = self.all_records
        self.fill_row(rows.cluster_centre, centres)
        self.fill_row(rows.cluster_spread, spreads)
        self.fill_row(rows.cluster_target, targets)
        self.fill_row(rows.cluster_probability, probabilities)
        self.fill_row(rows.cluster_cdf_before, probabilities.cumsum(axis=1) - probabilities)

    def fill_row(self, row: NDArray[np.float64], values: ArrayLike) -> None:
        """Fill `row` [group, ..., lane] of `all_records` from `values` [model, ...]."""
        row[...] = np.moveaxis(np.asarray(values)[self.model_indices], 1, -1)

    def enter_stage(self, stage: int, **overrides: float) -> None:
        """Load the constants of schedule stage `stage`, with `overrides` replacing parameters.

        Nothing changes, and `overrides` are ignored, if `stage` is already the current stage.
        """
        if stage == self.stage:
            return
        step, self.stage = self.step, stage
        evaluate = step.build_python_evaluator(*step.constant_names)
        table = np.array(
            [evaluate(model.get_stage_values(stage) | overrides) for model in self.models]
        )
        for name, column in zip(step.constant_names, table.T, strict=True):
            if name in NAMED_CONSTANTS:
                self.memory[name] = column[self.model_indices]
            else:
                row_index = step.packed_constant_names.index(name)
                self.all_records.constants[:, row_index] = column[self.model_indices]
