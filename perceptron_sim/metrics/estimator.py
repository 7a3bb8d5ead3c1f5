"""The interface of error estimators.

Each file in estimators/ defines `ESTIMATOR`, an instance of a subclass of one of these classes:

- `PerModelEstimator` works from the order parameters of one model's students. This is the usual
  choice for a new estimator.
- `GaussianEstimator`, its base class, is vectorised over all models of a sweep as well.
- `CountingEstimator` works from explicit weights, on binary inputs.

Every estimator returns two errors. ε_g is the mean loss against the noiseless target. The noisy
error is a sign student's mean loss against the target with weight noise and target noise, but
without label flips; for any other student it equals ε_g. The caller derives ε_p from it.
"""

from abc import ABC, abstractmethod
from collections.abc import Sequence
from typing import ClassVar, NamedTuple

import numpy as np
from numpy.typing import NDArray

from ..arrays import Array, Indices
from ..model.mixture import Cluster
from ..model.model import Model
from ..model.order_parameters import OrderParameters
from ..quadrature.losses import LossEvaluator

Mask = NDArray[np.bool_]
RandomKeys = NDArray[np.uint64]


class ErrorEstimator(ABC):
    """The properties that all estimators declare. An instance is stateless and shared by threads.

    Attributes:
        method: The name of the numerical method.
        priority: Estimators are tried in increasing order of this number.
        tolerance: The relative error of an estimate. It is a bound for a deterministic method, and
            a typical standard deviation for a sampling method.
    """

    method: ClassVar[str]
    priority: ClassVar[int]
    tolerance: ClassVar[float]

    @abstractmethod
    def supports_model(self, model: Model) -> bool:
        """Return whether the method is correct for `model`, including all of its active parts."""


# Estimators that work from the order parameters


class Estimate(NamedTuple):
    """The errors of several students. Each field is broadcast to the students' leading shape."""

    eps_g: Array
    noisy_error: Array
    # False where the errors do not meet the tolerance. Those students go to the next estimator.
    is_resolved: Mask | bool = True
    # True where an unresolved student's ε_g is valid, and only its noisy error is missing.
    has_eps_g: Mask | bool = False
    # The standard error of ε_g, which a sampling method reports for the theory.
    standard_error: Array | float = 0.0


class StudentChunk(NamedTuple):
    """Students of one or more models that share a step graph and a shape, at each recorded α."""

    models: Sequence[Model]
    spread_factors: Sequence[float]  # [model]; see `StudentGroup`
    model_indices: Indices  # [student]
    keys: RandomKeys  # [student]
    stages: Indices  # [α]: the index of the schedule's stage
    students: OrderParameters  # [student, α]
    constants: dict[str, Array]  # the step's constants, each as [student or 1, α]
    is_theory: bool


class StudentGroup(NamedTuple):
    """Students of one model in one schedule stage. Each α of a student counts as one student."""

    model: Model
    stage: int
    students: OrderParameters  # [student]
    # The seed of each student's random numbers. No other source of randomness may be used.
    keys: RandomKeys
    # Multiplies each cluster's spread. It is below 1 for binary inputs in clusters.
    spread_factor: float
    # Whether these are points of the theory's curve, whose noise no mean over students reduces.
    is_theory: bool

    def list_clusters(self) -> list[Cluster]:
        """Return the model's clusters, with `spread_factor` applied and their labels encoded.

        Unclustered inputs are one cluster at the origin.
        """
        clusters, targets = self.model.mixture.clusters, self.model.cluster_targets
        return [
            cluster._replace(spread=cluster.spread * self.spread_factor, label=target)
            for cluster, target in zip(clusters, targets, strict=True)
        ]


class GaussianEstimator(ErrorEstimator):
    """An estimator that works from order parameters, because the fields are jointly normal.

    A student's estimate must not depend on the students that it is evaluated with.

    Attributes:
        supports_theory: Whether it is also used for the theory's curve.
    """

    supports_theory: ClassVar[bool] = True

    @abstractmethod
    def estimate_chunk(self, chunk: StudentChunk, is_requested: Mask) -> Estimate:
        """Return errors as [student, α]. Only those where `is_requested` is true are read."""


class PerModelEstimator(GaussianEstimator):
    """A `GaussianEstimator` that is called once for each model and schedule stage."""

    @abstractmethod
    def estimate_errors(self, group: StudentGroup) -> Estimate:
        """Return the errors of `group.students` as [student], averaged over all clusters."""

    def estimate_chunk(self, chunk: StudentChunk, is_requested: Mask) -> Estimate:
        """Call `estimate_errors` on the requested students of each model and stage."""
        eps_g, noisy_error, standard_error = np.zeros((3, *is_requested.shape))
        is_resolved, has_eps_g = np.zeros((2, *is_requested.shape), bool)
        combined = eps_g, noisy_error, is_resolved, has_eps_g, standard_error
        for model_index in np.unique(chunk.model_indices[is_requested.any(axis=1)]).tolist():
            in_model = is_requested & (chunk.model_indices == model_index)[:, None]
            for stage in np.unique(chunk.stages[in_model.any(axis=0)]).tolist():
                in_group = in_model & (chunk.stages == stage)
                student_indices, _ = in_group.nonzero()
                group = StudentGroup(
                    model=chunk.models[model_index],
                    stage=stage,
                    students=chunk.students.select_index(in_group),
                    keys=chunk.keys[student_indices],
                    spread_factor=chunk.spread_factors[model_index],
                    is_theory=chunk.is_theory,
                )
                for array, values in zip(combined, self.estimate_errors(group), strict=True):
                    array[in_group] = values
        return Estimate(*combined)


# Estimators that count errors on binary inputs


class StudentParameters(NamedTuple):
    """The explicit vectors and scalars of several students."""

    frame: Array  # [student, axis, component]: the axes, of which the teacher's come first
    weights: Array  # [student, unit, component]
    bias: Array  # [student, unit]
    state: Array  # [student, state variable, unit]
    tie_tolerance: Array  # [student]: fields that differ by at most this are tied


class BinaryCluster(NamedTuple):
    """Binary inputs whose components are independent, with the mean sign · ρ/√N."""

    sign: int
    label: float  # used only if `model.has_labelled_inputs`


class CountingEstimator(ErrorEstimator):
    """An estimator that averages the loss of explicit weights over binary inputs.

    The first one that supports a model is used, and it must resolve every student.
    """

    @abstractmethod
    def estimate_errors(
        self,
        losses: LossEvaluator,
        students: StudentParameters,
        cluster: BinaryCluster,
        keys: RandomKeys,
    ) -> Array:
        """Return ε_g and the noisy error on inputs from `cluster`, as [2, student].

        `losses` holds the model and the stage. Each student's inputs must depend only on its own
        parameters and on its entry of `keys`.
        """

    @abstractmethod
    def estimate_nanoseconds(self, model: Model) -> float:
        """Return the approximate time to count one student's errors, for planning a run."""

    def compile_kernel(self) -> None:
        """Compile or load the estimator's kernel ahead of its first use, if it has one."""
