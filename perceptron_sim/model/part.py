"""The interface by which a feature of the model, such as weight decay or momentum, is declared.

Each feature is a *part*: one file in model/parts with a module attribute `part`. The file is
discovered automatically, and its name is the part's name. This complete part clips updates:

    import math

    from ... import parsing
    from ..part import Parameter, Part

    part = Part(
        Parameter(
            name="clip",
            default=math.inf,
            parse=parsing.make_float_parser(0),
            help="Maximum magnitude of an update.",
        )
    )

    @part.define_quantity
    def update(update: float, clip: float) -> float:
        return max(-clip, min(update, clip))

It provides `--clip` in the simulation, the theory, configs and sweeps. After adding a parameter,
run scripts/keywords, which declares it to mypy as `model.parameters.clip`.

Every part is imported at start-up, so a part imports NumPy, and the modules that depend on it
(state_transform.py, geometry.py), only inside its functions. docs/contributing.md has more
examples.
"""

import importlib
import pkgutil
from collections.abc import Callable, Collection, Iterator, Mapping, Sequence
from types import ModuleType
from typing import TYPE_CHECKING, NamedTuple, TypeVar

from ..parsing import Parser, Schedule
from .effects import Effect

if TYPE_CHECKING:
    from ..arrays import Array
    from .model import Model
    from .order_parameters import StudentOverlaps
    from .parameters import ModelParameters
    from .state_transform import StateTransform

# The signatures of the hooks. The method of `Part` that registers each one documents it.
QuantityFunction = TypeVar("QuantityFunction", bound=Callable[..., float])
DerivedConstant = Callable[["Model"], float | Schedule]
PerUnitValue = Callable[["Model"], float | Sequence[float]]
AuxiliaryError = Callable[["Model", "Array"], "StateTransform | list[StateTransform]"]
ObservableFunction = Callable[["Model", "StudentOverlaps"], "Array"]
StageTransform = Callable[["Model", int, int], "StateTransform | None"]
DefaultSetter = Callable[["ModelParameters", Collection[str]], None]
StabilityFactor = Callable[["Model"], float]
ModelValidator = Callable[["Model"], None]

# The headings under which `--help` lists the parameters.
INPUTS_SECTION = "Inputs"
TEACHER_SECTION = "Teacher and noise"
LEARNING_SECTION = "Student and learning"

# The name of the weight vector J among the vectors of a unit.
WEIGHTS = "weights"
# A prefix in the name of a quantity or a state variable. It stands for each learnt scalar of a unit
# (`bias`, `head`), so `scalar_change` becomes `bias_change` and `head_change`.
SCALAR_PLACEHOLDER = "scalar"


class Parameter(NamedTuple):
    """A model parameter. It becomes a flag, a TOML key, a Python keyword and a result attribute.

    Attributes:
        name: The Python spelling, such as `bias_rate` for `--bias-rate`.
        default: The value if none is specified. It should make the part a no-op.
        parse: Converts a string or a TOML or Python value, or raises ValueError. See parsing.py.
        help: The description in `--help`.
        section: The heading under which `--help` lists it.
        symbol: Its TeX symbol in plots.
        metavar: The placeholder for its value in `--help`.
        annotation: The type of the Python keyword. A `float` or an `int` can be swept.
        resolved_type: The type of `model.parameters.NAME`, if that differs from `annotation`.
        is_schedulable: Whether `--schedule` can change it during a run.
        is_per_step: Whether it is a rate per unit of α, of which each step applies the fraction
            batch/N. Its value must then be below N/batch.
        is_applicable: Returns whether it has any effect on a model. If not, it is reset to
            `default`, and specifying it is an error.
        get_implied_value: Returns the value that a result reports if the parameter is None.
        is_always_reported: Whether a result reports it even at its default.
    """

    name: str
    default: object
    parse: Parser[object]
    help: str
    section: str = LEARNING_SECTION
    symbol: str = ""
    metavar: str = "X"
    annotation: str = "float"
    resolved_type: str = ""
    is_schedulable: bool = False
    is_per_step: bool = False
    is_applicable: Callable[["Model"], object] = lambda model: True
    get_implied_value: Callable[["Model"], object] = lambda model: None
    is_always_reported: bool = False

    def get_resolved_type(self) -> str:
        """Return the annotation of this parameter's attribute in `Model.parameters`."""
        if self.resolved_type:
            return self.resolved_type
        return f"{self.annotation} | None" if self.default is None else self.annotation


class StateVariable(NamedTuple):
    """A scalar that each student unit carries from step to step.

    Quantities read it by its name. The quantity `NAME_change` is its derivative with respect to α:
    each example adds `NAME_change`/N to it.

    Attributes:
        name: Its name. With the prefix `SCALAR_PLACEHOLDER` there is one for each learnt scalar.
        get_initial_value: Returns its value at α = 0, for all units or as one value per unit.
        output_name: If not empty, results record it as an observable of this name.
        description: The description of that observable.
        symbol: The TeX symbol of that observable in plots.
        is_omitted_if_unused: Whether it is left out of a model in which no quantity reads it.
        is_per_task: Whether each task has a separate copy, which is frozen during other tasks.
        scales_with: The name of the vector to which it is proportional, if any. When the vectors
            of a scale-free rule are rescaled, it is multiplied by the same factor.
    """

    name: str
    get_initial_value: PerUnitValue = lambda model: 0.0
    output_name: str = ""
    description: str = ""
    symbol: str = ""
    is_omitted_if_unused: bool = False
    is_per_task: bool = False
    scales_with: str = ""


class AuxiliaryVector(NamedTuple):
    """An N-dimensional vector that each student unit carries in addition to its weights J.

    A step replaces each vector V of a unit, including J, by a linear combination:

        V ← V + V_update · ξ/√N + Σ_U V_from_U · U/N

    Parts define the coefficients as quantities, with the vectors' names for V and U, as in
    `velocity_from_weights`. An undefined coefficient is 0, except that `weights_update` is the
    rule's `update`. All coefficients are computed from the vectors before the step. They may read
    `NAME_field`, which is V·ξ/√N; `field` is `weights_field` plus the bias.

    Attributes:
        name: The name that stands for V in those quantities.
        starts_as_weights: Whether its initial value is a copy of J instead of 0.
        shares_weights_update: Whether it receives `weights_update` instead of `NAME_update`.
    """

    name: str
    starts_as_weights: bool = False
    shares_weights_update: bool = False


class DerivedObservable(NamedTuple):
    """A recorded function of a student's overlaps; see `Part.add_observable`."""

    compute: ObservableFunction
    description: str
    symbol: str


class Part:
    """A group of parameters, with the quantities of a step that they define or refine.

    A part is *active* in a model if one of its parameters is scheduled or differs from its default,
    if it has `is_always_active`, or if such a part lists it in `required_parts`.

    Each public method is a decorator that registers a hook. Unless its docstring says otherwise, a
    hook is used only in models in which the part is active. Only the functions of `define_quantity`
    are compiled; all other hooks are ordinary Python.
    """

    def __init__(
        self,
        *parameters: Parameter,
        is_always_active: bool = False,
        required_parts: Sequence[str] = (),
        states: Sequence[StateVariable] = (),
        vector: AuxiliaryVector | None = None,
        learned_scalar: str = "",
        rule_calls: Mapping[str, Mapping[str, str]] = {},
        is_discrete: bool = False,
        effects: Effect = Effect.UNDECLARED,
    ) -> None:
        """Declare a part.

        Args:
            parameters: The model parameters that the part adds.
            is_always_active: Whether the part is active even if all `parameters` have defaults.
            required_parts: The names of the parts that this one activates.
            states: The scalars that it adds to each student unit. A state variable replaces one of
                the same name from an earlier part.
            vector: The vector that it adds to each student unit.
            learned_scalar: The name of a scalar, such as `bias`, that each unit learns in addition
                to J, through the quantity `NAME_change`. Momentum and averaging apply to it.
            rule_calls: Additional evaluations of the learning rule. Each key is the quantity that
                receives the rule's value, and maps inputs of the rule to the quantities that are
                passed instead, as in `{"head_delta": {"slope": "unit_activity"}}`.
            is_discrete: Whether the theory must advance α in steps of batch/N instead of solving
                differential equations. The theory then depends on N.
            effects: The properties by which fast paths decide whether they support the part. With
                the default, a model with this part always falls back to the general path.
        """
        self.name = ""  # `load_part` sets it to the name of the part's module
        self.parameters = parameters
        self.is_always_active = is_always_active
        self.required_parts = required_parts
        self.states = states
        self.vector = vector
        self.learned_scalar = learned_scalar
        self.rule_calls = rule_calls
        self.is_discrete = is_discrete
        self.effects = effects

        self.quantities: list[Callable[..., float]] = []
        self.derived_constants: dict[str, DerivedConstant] = {}
        self.teacher_scalars: dict[str, PerUnitValue] = {}
        self.auxiliary_errors: dict[str, AuxiliaryError] = {}
        self.observables: dict[str, DerivedObservable] = {}
        self.stage_transforms: list[StageTransform] = []
        self.default_setters: list[DefaultSetter] = []
        self.stability_factors: list[StabilityFactor] = []
        self.validators: list[ModelValidator] = []

    def define_quantity(self, function: QuantityFunction) -> QuantityFunction:
        """Register `function` as a definition of the quantity that has its name.

        A quantity is one number for one example and one unit. `function` is compiled, so it may use
        only scalar arithmetic, conditionals, `math` and jit/special.py. Its arguments are passed by
        name, and each is one of the following:

        - A parameter of an active part, a derived constant, a teacher scalar or a state variable.
        - An input of a rule (`RULE_INPUTS` in rule.py), such as `field`, `label`, `q` or `alpha`.
        - Another quantity. The function receives its final value, after all parts have refined it.
        - The quantity itself. The function then *refines* it: it receives the value from the
          preceding definition, or 0 if there is none. The always active parts come first, and then
          the others in alphabetical order.

        A part can refine these quantities:

            response         the contribution g(u) of one teacher unit to the target
            target           the sum of the responses, before noise
            activity, slope  a real-valued unit's contribution g(y) to the output, and g′(y)
            f                the value that the rule returns
            delta            the error signal δ, which is f · label for a sign student and else f
            learning_rate    γ
            update           γδ, the coefficient of ξ/√N
            V_update         the coefficients in the step of a vector V; see `AuxiliaryVector`
            V_from_U
            NAME_change      the derivative of the bias or of a `StateVariable` with respect to α
            rescaling        the factor on J at the end of a step. The theory also needs
                             `rescaling_rate`; see parts/normalize.py

        A function whose name begins with `SCALAR_PLACEHOLDER` is repeated for each learnt scalar.
        part_validation.py rejects a quantity that nothing reads, a definition that discards another
        part's value, and a change to `label`, `field` or `output`.
        """
        self.quantities.append(function)
        return function

    def derive_constant(self, function: DerivedConstant) -> DerivedConstant:
        """Register `function(model)` as a constant of that name, which quantities can read.

        Use it for a constant that needs the `Model`; a function of parameters alone can be a
        quantity. `function` returns a number, or a schedule: a tuple of (α, value) pairs in
        increasing order from α = 0. Each α of a schedule starts a new stage of the run.
        """
        self.derived_constants[function.__name__] = function
        return function

    def define_teacher_scalar(self, function: PerUnitValue) -> PerUnitValue:
        """Register `function(model)` as a constant of that name with a value per teacher unit.

        `function` returns one number for all M teacher units, or a sequence of M numbers. The
        quantities of a teacher unit, such as `response`, can read it.
        """
        self.teacher_scalars[function.__name__] = function
        return function

    def add_observable(
        self, description: str, symbol: str = ""
    ) -> Callable[[ObservableFunction], ObservableFunction]:
        """Return a decorator that registers an observable: a function of the student's overlaps.

        The simulation and the theory record it under the function's name, with a mean and a
        standard error, and `--passage`, `plot` and `export` accept it. `function(model, overlaps)`
        receives `StudentOverlaps` (order_parameters.py), whose arrays are [student, α, …], and
        returns an array [student, α]. A part that only records does not affect learning, and should
        declare `effects=Effect.NONE`.

        Args:
            description: The attribute `long_name` of the datasets.
            symbol: The TeX symbol in plots.
        """

        def register_observable(function: ObservableFunction) -> ObservableFunction:
            self.observables[function.__name__] = DerivedObservable(function, description, symbol)
            return function

        return register_observable

    def add_auxiliary_error(self, function: AuxiliaryError) -> AuxiliaryError:
        """Register an observable: the generalization error ε_g of a transformed student.

        The simulation and the theory record it under the name of `function`, such as
        `eps_averaged`. `function(model, alphas)` receives the α at which students are evaluated,
        and returns a `StateTransform` whose coefficients have the shape of `alphas`. If it returns
        a list with one transform per task, the observable has a task dimension. The transform does
        not affect learning.
        """
        self.auxiliary_errors[function.__name__] = function
        return function

    def add_stage_transform(self, function: StageTransform) -> StageTransform:
        """Register a transform that is applied to the student when a new stage begins.

        A stage is an interval of α in which all scheduled values are constant.
        `function(model, previous_stage, stage)` receives two indices into `model.stage_alphas`,
        which need not be adjacent. It returns a `StateTransform` of the axes and of the units'
        scalars, or None to leave the student unchanged. If several parts return a transform for
        the same stages, only the first one is applied.
        """
        self.stage_transforms.append(function)
        return function

    def add_default_setter(self, function: DefaultSetter) -> DefaultSetter:
        """Register a function that derives the defaults of other parameters from this part's.

        `function(parameters, explicit_names)` assigns to attributes of `parameters`, and should not
        overwrite those in `explicit_names`, which the user specified. It is called for every model,
        even if the part is inactive, and before the `Model` exists: `teacher`, `activation`,
        `rule`, `units` and `order` do not have their resolved values or types yet.
        """
        self.default_setters.append(function)
        return function

    def add_stability_factor(self, function: StabilityFactor) -> StabilityFactor:
        """Register a divisor of the largest stable learning rate of a real-valued student.

        That rate is the upper limit on the default of `--rate`; see defaults.py. `function(model)`
        returns at least 1. It is called even if the part is inactive, and must then return 1. It
        may read `model.parameters`, but not `model.parts` or `model.step`, which would be cached
        before the defaults are complete.
        """
        self.stability_factors.append(function)
        return function

    def add_validator(self, function: ModelValidator) -> ModelValidator:
        """Register `function(model)`, which raises `BadInput` if the part cannot apply to `model`.

        It is called after all defaults are set. Its message should name the option as `--name`, the
        value received, the value expected and a remedy.
        """
        self.validators.append(function)
        return function


def import_submodules(package: str) -> Iterator[ModuleType]:
    """Import and yield each module of `package` in alphabetical order."""
    for module_info in pkgutil.iter_modules(importlib.import_module(package).__path__):
        yield importlib.import_module(f"{package}.{module_info.name}")


def load_part(module: ModuleType) -> Part:
    """Return `module.part`, with its name set to the last component of the module's name."""
    part: Part = module.part
    part.name = module.__name__.rpartition(".")[2]
    return part
