"""Learning rules: their declaration, and the inspection of their signatures."""

import inspect
import keyword
import math
import numbers
from collections.abc import Callable, Mapping
from dataclasses import dataclass
from typing import TYPE_CHECKING, NamedTuple, TypeVar

from .. import limits
from ..errors import BadInput, format_suggestion
from ..jit.references import unwrap_function
from ..user_code.function import ModelFunction

if TYPE_CHECKING:
    from .model import Model

RuleFunction = TypeVar("RuleFunction", bound=Callable[..., object])
_WindowFunction = Callable[..., tuple[float, float]]
_MessageFunction = Callable[["Model"], str | None]

# The quantities that a rule can name as arguments. docs/rules.md defines them.
COMMON_INPUTS = ("field", "label", "output", "q", "one_minus_q", "alpha", "n")
NOISE_INPUTS = ("lam", "omega", "sigma", "assume_lam", "assume_omega")
# These exist for only one type of student.
STUDENT_INPUTS = {
    "sign": ("x", "h", "r", "one_minus_r2", "lam_hat"),
    "real": ("slope",),
    "argmax": ("softmax",),
}
RULE_INPUTS = (
    *COMMON_INPUTS,
    *NOISE_INPUTS,
    *(name for names in STUDENT_INPUTS.values() for name in names),
)
WINDOW_INPUTS = ("q", "one_minus_q", "r", "one_minus_r2", "n", *NOISE_INPUTS)

# The lower bound on `one_minus_q` and `one_minus_r2`, so that a rule can divide by them.
MIN_GAP = 1e-30
# The prefix of a rule's parameters and state variables within a model, which keeps them from
# colliding with the names of model parameters and quantities.
USER_PREFIX = "user_"


def _get_no_message(_model: "Model") -> None:
    return None


class RuleTraits(NamedTuple):
    """The properties of a rule that its signature does not show.

    `learning_rule` documents the first four fields, and `builtin_rule` the others.
    """

    q0: float | None = None
    scale_free: bool = False
    state: Mapping[str, float] = {}
    window: _WindowFunction | None = None
    student_type: str | None = None
    get_no_learning_reason: _MessageFunction = _get_no_message
    get_remark: _MessageFunction = _get_no_message


def learning_rule(
    *,
    q0: float | None = None,
    scale_free: bool = False,
    state: Mapping[str, float] | None = None,
    window: Callable[..., tuple[float, float]] | None = None,
) -> Callable[[RuleFunction], RuleFunction]:
    """Return a decorator that declares optional properties of a user-defined learning rule.

    Args:
        q0: The initial Q = J·J/N. 0 means that the rule must start from J = 0. A positive number
            means that it cannot leave J = 0, and is the default of the option `q0`.
        scale_free: Whether the rule's value is proportional to √Q, so that J may be rescaled to
            keep its norm from overflowing or underflowing.
        state: The initial value of each state variable that a unit carries, by name. The rule
            reads them as arguments. It returns its value followed by their derivatives with
            respect to α, in this order.
        window: A function that returns the minimum and maximum h outside which the rule makes no
            update. The overlap engine then skips the examples outside that interval.
    """
    return _make_traits_decorator(RuleTraits(q0, scale_free, state or {}, window))


def builtin_rule(
    student_type: str,
    *,
    q0: float | None = None,
    scale_free: bool = False,
    state: Mapping[str, float] = {},
    window: _WindowFunction | None = None,
    get_no_learning_reason: _MessageFunction = _get_no_message,
    get_remark: _MessageFunction = _get_no_message,
) -> Callable[[RuleFunction], RuleFunction]:
    """Return a decorator that registers a function in model/rules as a built-in rule.

    `q0`, `scale_free`, `state` and `window` are as in `learning_rule`.

    Args:
        student_type: The type of student that the rule is for: `sign`, `real` or `argmax`.
        get_no_learning_reason: Returns why the rule makes no update in a model, or else None.
        get_remark: Returns a caveat about the rule in a model, which a run prints, or else None.
    """
    return _make_traits_decorator(
        RuleTraits(q0, scale_free, state, window, student_type, get_no_learning_reason, get_remark)
    )


def _make_traits_decorator(traits: RuleTraits) -> Callable[[RuleFunction], RuleFunction]:
    """Return a decorator that stores `traits` in the attribute `traits` of a function."""

    def attach_traits(function: RuleFunction) -> RuleFunction:
        vars(function)["traits"] = traits
        return function

    return attach_traits


@dataclass(frozen=True, eq=False)
class Rule:
    """A validated learning rule, built-in or user-defined.

    Attributes:
        function: The function that returns the rule's value.
        inputs: Its arguments without a default, which name quantities or state variables.
        parameter_defaults: Its arguments with a numeric default, which `--set` can change.
        traits: The properties that its decorator declared.
        window: The function of `traits.window`, if there is one.
        window_inputs: The arguments of `window`, which name quantities or parameters of the rule.
    """

    function: ModelFunction
    inputs: tuple[str, ...]
    parameter_defaults: dict[str, float]
    traits: RuleTraits
    window: ModelFunction | None
    window_inputs: tuple[str, ...]

    @property
    def name(self) -> str:
        return self.function.name

    def reads_any(self, *names: str) -> bool:
        """Return whether any of `names` is an input of the rule or of its window."""
        return not {*names}.isdisjoint(self.inputs + self.window_inputs)


def inspect_rule(function: ModelFunction) -> Rule:
    """Return the rule that the signature and the traits of `function` describe.

    Raises:
        BadInput: A trait is invalid, or an argument is neither an input nor has a default.
    """
    traits: RuleTraits = getattr(function.implementation, "traits", RuleTraits())
    location = function.source_location
    _validate_traits(traits, location)
    inputs, defaults = _classify_parameters(function, (*RULE_INPUTS, *traits.state))
    if conflicts := traits.state.keys() & defaults:
        raise BadInput(f"{location}: {conflicts.pop()} is state, so it takes no default")
    if traits.scale_free and "one_minus_q" in inputs:
        raise BadInput(f"{location}: a rule that reads one_minus_q is not scale-free")
    if traits.window is None:
        return Rule(function, inputs, defaults, traits, None, ())

    window_implementation = unwrap_function(traits.window)
    if not window_implementation:
        raise BadInput(
            f"{location}: window must be a function that returns the minimum and maximum h, "
            f"not {type(traits.window).__name__}"
        )
    # For a built-in rule this name is a key in config/frozen_step.json, so it must not change.
    window_name = f"the window of {function.name}"
    window = ModelFunction(window_name, window_implementation, function.is_user_defined)
    window_inputs, window_defaults = _classify_parameters(window, (*WINDOW_INPUTS, *defaults))
    shared_parameters = window_defaults.keys() & defaults
    return Rule(function, inputs, defaults, traits, window, (*window_inputs, *shared_parameters))


def _validate_traits(traits: RuleTraits, location: str) -> None:
    """Raise `BadInput` if `traits.q0` or `traits.state` of the rule at `location` is invalid."""
    if traits.q0 is not None and not (_is_number(traits.q0) and 0 <= traits.q0 < math.inf):
        raise BadInput(f"{location}: learning_rule(q0={traits.q0}) must be finite and at least 0")
    if not isinstance(traits.state, Mapping) or len(traits.state) > limits.MAX_STATE_VARIABLES:
        raise BadInput(
            f"{location}: state must be a dict of up to {limits.MAX_STATE_VARIABLES} numbers"
        )
    for name, value in traits.state.items():
        if not (str(name).isidentifier() and _is_number(value) and math.isfinite(value)):
            raise BadInput(
                f"{location}: state needs names with finite numbers, not {name!r}: {value!r}"
            )
        if name in RULE_INPUTS or keyword.iskeyword(name):
            raise BadInput(f"{location}: the name {name} is reserved; rename that state variable")


def _is_number(value: object) -> bool:
    return isinstance(value, numbers.Real) and not isinstance(value, bool)


def _classify_parameters(
    function: ModelFunction, valid_inputs: tuple[str, ...]
) -> tuple[tuple[str, ...], dict[str, float]]:
    """Return the parameters of `function` that have no default, and its numeric defaults by name.

    A parameter with a non-numeric default is in neither group, and always keeps that default.

    Raises:
        BadInput: A parameter cannot be passed by name, or has no default and is not one of
            `valid_inputs`.
    """
    inputs, defaults = [], {}
    location = function.source_location
    signature = inspect.signature(function.implementation, follow_wrapped=False)
    for name, parameter in signature.parameters.items():
        if parameter.kind not in (parameter.POSITIONAL_OR_KEYWORD, parameter.KEYWORD_ONLY):
            raise BadInput(f"{location}: parameters are passed by name, which {name} cannot be")
        if _is_number(parameter.default):
            defaults[name] = float(parameter.default)
        elif parameter.default is parameter.empty:
            if name not in valid_inputs:
                raise BadInput(
                    f"{location}: unknown parameter {name!r}: "
                    f"{format_suggestion(name, valid_inputs)} "
                    f"(a user-defined parameter needs a default, as in {name}=0.5)"
                )
            inputs.append(name)
    return tuple(inputs), defaults
