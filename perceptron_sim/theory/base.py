"""The interface that every theory in the registry implements, and the solution that it returns."""

import math
from abc import ABC, abstractmethod
from typing import ClassVar, NamedTuple

from ..arrays import Array
from ..model.model import Model
from ..model.order_parameters import OrderParameters
from .evaluation_cache import EvaluationCache
from .fluctuations import Fluctuations
from .systems import deterministic_terms
from .systems.ode_system import ODESystem


class TheorySolution(NamedTuple):
    """The observables of a theory at a sequence of α.

    Attributes:
        curves: each observable by name, as [α, …]. Values are NaN from a failure on, and wherever
            they would be inaccurate.
        failure: where and why the solver failed, or None.
        quadrature_error: the estimated error of ε_g, if it came from quasi-Monte Carlo quadrature.
        omission_reason: why some values are NaN although the solver has not failed, or None.
        holds_until: the α at which students of the model's N depart from the theory.
    """

    curves: dict[str, Array]
    failure: str | None = None
    quadrature_error: Array | None = None
    omission_reason: str | None = None
    holds_until: float = math.inf


class Theory(ABC):
    """A method that computes the mean learning curves of a family of models without simulation.

    A theory has no state. To add one, subclass this class, or `ODETheory` or `MultiUnitTheory` if
    it integrates an ODE system, and list an instance in `registry.THEORIES`.

    Attributes:
        name: a short identifier, for tables.
        method: a phrase that describes how the averages over examples are computed.
        tolerance: the relative accuracy of ε_g. If the model takes discrete steps (batches or
            momentum), discrete_trajectory.py limits it to 10⁻³.
    """

    name: ClassVar[str]
    method: ClassVar[str]
    tolerance: ClassVar[float]

    @abstractmethod
    def supports_model(self, model: Model) -> bool:
        """Return whether `model` belongs to the family for which this theory is derived.

        If it does not, the registry falls back to the next theory. A special case must return
        False for any part whose `Effect` it does not implement.
        """

    def get_unsupported_reason(self, model: Model) -> str | None:
        """Return why a model of this theory's family has no valid solution, or None if it has one.

        The message is shown to the user if no other theory solves `model`. An override should
        include these checks, which apply to every theory.
        """
        if model.stores_examples:
            return "there is no theory for examples that are reused (--training-set or --data)"
        return deterministic_terms.get_unsupported_reason(model)

    @abstractmethod
    def solve(
        self, model: Model, alphas: Array, as_matrices: bool, evaluation_cache: EvaluationCache
    ) -> TheorySolution:
        """Compute the observables of a supported model.

        Args:
            model: the model, for which `supports_model` is true.
            alphas: increasing values of α. They lie on whole steps if the model is discrete.
            as_matrices: whether to report the overlaps as the matrices `overlap_teacher` and
                `overlap_student`, rather than as `r` and `q`.
            evaluation_cache: stores expensive intermediate results for checkpoints.

        Returns:
            The solution. Its `failure` has the form "at α = …: cause", and the caller fills in
            `holds_until`.

        Raises:
            PsimError: if the equations cannot be set up for this model.
        """

    def create_reference_system(
        self, model: Model, initial_student: OrderParameters
    ) -> ODESystem | None:
        """Create the ODE system about whose solution the stability analysis expands.

        Args:
            model: a supported model.
            initial_student: the order parameters at α = 0.

        Returns:
            A system whose error is small compared with 1/√N, or None to fall back to the next
            theory in the registry.
        """
        return None

    def create_fluctuations(self, model: Model, student: OrderParameters) -> Fluctuations | None:
        """Create the description of how students of finite N fluctuate about the theory.

        Args:
            model: a supported model.
            student: the theory's order parameters at α = 0, or just after a stage of the schedule
                has transformed the student.

        Returns:
            The fluctuations from that point on, or None to fall back to the next theory in the
            registry.
        """
        return None
