"""Collect the definitions of the quantities of a step, and its state variables.

The definitions come from the activations of teacher and student, from the rule and from the parts.
"""

import inspect
from collections.abc import Callable, Iterator, Sequence
from functools import cache

from ..user_code.function import ModelFunction
from .activation import Activation
from .composer import QuantityDefinition
from .part import SCALAR_PLACEHOLDER, Part, StateVariable
from .rule import USER_PREFIX, Rule

# Half the step of the central difference for g′. It balances truncation and rounding errors.
_CENTRAL_DIFFERENCE_OFFSET = 2.0**-18


def collect_definitions(
    teacher: Activation,
    activation: Activation,
    rule: Rule | None,
    parts: Sequence[Part],
    learned_scalars: Sequence[str],
) -> dict[str, list[QuantityDefinition]]:
    """Return the definitions of each quantity by its name, in the order in which they apply."""
    definitions: dict[str, list[QuantityDefinition]] = {}
    for definition in (
        _make_teacher_definition(teacher),
        *_iter_activation_definitions(activation),
        *(_iter_rule_definitions(rule, parts) if rule else ()),
        *_iter_part_definitions(parts, learned_scalars),
    ):
        for name in definition.results:
            definitions.setdefault(name, []).append(definition)
    return definitions


def collect_declared_states(
    rule: Rule | None, parts: Sequence[Part], learned_scalars: Sequence[str]
) -> list[StateVariable]:
    """Return the state variables of `rule`, followed by those of `parts`.

    One whose name begins with `SCALAR_PLACEHOLDER` is repeated for each of `learned_scalars`. If
    two have the same name, the later one replaces the earlier one at its index.
    """
    rule_state = rule.traits.state if rule else {}
    states = [
        StateVariable(USER_PREFIX + name, _make_constant_function(initial_value), output_name=name)
        for name, initial_value in rule_state.items()
    ]
    part_states = [state for part in parts for state in part.states]
    per_task_names = {state.name for state in part_states if state.is_per_task}
    for state in part_states:
        if not state.name.startswith(SCALAR_PLACEHOLDER):
            states.append(state)
            continue
        for scalar in learned_scalars:
            name = _substitute_scalar_name(scalar, state.name)
            states.append(state._replace(name=name, is_per_task=scalar in per_task_names))
    return [*{state.name: state for state in states}.values()]


def format_task_state_name(state_name: str, task_offset: int) -> str:
    """Return the name of the copy of a state variable for the task `task_offset` switches ahead."""
    return f"{state_name}_in_{task_offset}" if task_offset else state_name


def _make_constant_function(value: float) -> Callable[[object], float]:
    return lambda _model: float(value)


def _substitute_scalar_name(scalar: str, name: str) -> str:
    """Return `name` with a leading `SCALAR_PLACEHOLDER` replaced by `scalar`, such as `bias`."""
    if name.startswith(SCALAR_PLACEHOLDER):
        return scalar + name.removeprefix(SCALAR_PLACEHOLDER)
    return name


def _make_teacher_definition(teacher: Activation) -> QuantityDefinition:
    """Define `teacher_activity` as g(u), or as the field u or input label if there is no g."""
    g = teacher.g or _wrap_builtin(_identity)
    argument = "input_label" if teacher.name in ("cluster", "data") else "scaled_field"
    return _make_unary_definition(g, argument, "teacher_activity")


def _iter_activation_definitions(activation: Activation) -> Iterator[QuantityDefinition]:
    """Define a real-valued student's `unit_activity` g(y) and `unit_slope` g′(y).

    If `activation` has no analytic slope, g′ is a central difference.
    """
    g = activation.g
    if not g:
        return
    yield _make_unary_definition(g, "field", "unit_activity")
    if activation.slope:
        yield _make_unary_definition(_wrap_builtin(activation.slope), "field", "unit_slope")
        return
    for side, shift_field in (("above", _shift_field_up), ("below", _shift_field_down)):
        yield _make_builtin_definition(shift_field, f"field_{side}")
        yield _make_unary_definition(g, f"field_{side}", f"activity_{side}")
    yield _make_builtin_definition(_compute_central_difference, "unit_slope")


def _iter_rule_definitions(rule: Rule, parts: Sequence[Part]) -> Iterator[QuantityDefinition]:
    """Define the rule's value `f` and state changes, the parts' `rule_calls`, and the window."""
    user_names = (*rule.parameter_defaults, *rule.traits.state)

    def map_to_quantities(*arguments: str) -> dict[str, str]:
        return {name: USER_PREFIX + name if name in user_names else name for name in arguments}

    change_names = [f"{USER_PREFIX}{name}_change" for name in rule.traits.state]
    arguments = map_to_quantities(*rule.inputs, *rule.parameter_defaults)
    yield QuantityDefinition(rule.function, arguments, ("f", *change_names))
    for part in parts:
        for result, replacements in part.rule_calls.items():
            call_arguments = {
                argument: replacements.get(quantity, quantity)
                for argument, quantity in arguments.items()
            }
            # Only the first call changes the rule's state, so nothing reads these results.
            unused_results = (f"{result}_{name}" for name in change_names)
            yield QuantityDefinition(rule.function, call_arguments, (result, *unused_results))
    if rule.window:
        window_arguments = map_to_quantities(*rule.window_inputs)
        yield QuantityDefinition(rule.window, window_arguments, ("window_low", "window_high"))


def _iter_part_definitions(
    parts: Sequence[Part], learned_scalars: Sequence[str]
) -> Iterator[QuantityDefinition]:
    """Yield the definitions of `parts`, with each `scalar_…` repeated for all `learned_scalars`."""
    for part in parts:
        for function in part.quantities:
            name = function.__name__
            template = _make_builtin_definition(function, name)
            is_per_scalar = name.startswith(SCALAR_PLACEHOLDER)
            # Substituting the placeholder for itself leaves all names unchanged.
            for scalar in learned_scalars if is_per_scalar else [SCALAR_PLACEHOLDER]:
                arguments = {
                    argument: _substitute_scalar_name(scalar, argument)
                    for argument in template.arguments
                }
                results = (_substitute_scalar_name(scalar, name),)
                yield QuantityDefinition(template.function, arguments, results, part.name)


@cache
def _wrap_builtin(function: Callable[..., float]) -> ModelFunction:
    """Return the `ModelFunction` of a built-in `function`, which all steps share."""
    return ModelFunction.from_builtin(function)


@cache
def _make_builtin_definition(function: Callable[..., float], result: str) -> QuantityDefinition:
    """Define the quantity `result` by `function`, whose argument names are quantities."""
    arguments = {name: name for name in inspect.signature(function).parameters}
    return QuantityDefinition(_wrap_builtin(function), arguments, (result,))


def _make_unary_definition(
    function: ModelFunction, argument: str, result: str
) -> QuantityDefinition:
    """Define the quantity `result` as `function` of the quantity `argument`."""
    parameter_name = function.implementation.__code__.co_varnames[0]
    return QuantityDefinition(function, {parameter_name: argument}, (result,))


def _identity(value: float) -> float:
    return value


def _shift_field_up(field: float) -> float:
    return field + _CENTRAL_DIFFERENCE_OFFSET


def _shift_field_down(field: float) -> float:
    return field - _CENTRAL_DIFFERENCE_OFFSET


def _compute_central_difference(activity_above: float, activity_below: float) -> float:
    return (activity_above - activity_below) * (0.5 / _CENTRAL_DIFFERENCE_OFFSET)
