"""Hash the code of a model for `model_hash` and `rule_hash`, without reading built-in code.

A user-defined function is hashed by its syntax tree. A built-in one contributes a constant, so
refactoring psim changes the identity of no result. A change to the numbers must instead be declared
in corrections.py.

The constants are in frozen_step.json, which must never change: stored results, their default file
names and submitted jobs depend on it. It holds the quantities of a step as format 3 defined them,
each with a digest and the names of its arguments. Those names, such as `number` for a learnt
scalar and the prefix `own_` for a rule's variables, are data and need not match the present parts.
A new part, rule or activation needs no entry, since its parameters or its name already distinguish
the model.
"""

import json
from collections.abc import Iterable, Iterator, Sequence
from pathlib import Path
from typing import NamedTuple

from ..hashing import compute_digest
from ..model.rule import Rule
from ..model.step import StepGraph
from ..user_code.function import ModelFunction

_FROZEN = json.loads(Path(__file__).with_name("frozen_step.json").read_text(encoding="utf-8"))
# The quantities that a simulation reads directly, apart from the patterns in `_is_output`.
_OUTPUTS = {"weights_update", "rescaling", "window_low", "omega_sine", "drift_cosine", "drift_sine"}
_LEARNT_SCALARS = {"bias": "bias", "head_rate": "head"}  # by the part that makes a unit learn it


class _Definition(NamedTuple):
    """One definition of a quantity in the frozen description of a step."""

    quantity: str
    function_hash: str
    arguments: Sequence[str]


def hash_function(function: ModelFunction) -> str:
    """Return the hash of a rule, a rule's window or an activation."""
    if function.is_user_defined:
        return function.source_hash
    return _FROZEN["functions"].get(function.name, function.name)


def hash_step(step: StepGraph) -> str:
    """Return the hash of all functions on which a learning step depends."""
    assert step.rule
    definitions = [
        *_iter_unit_definitions(step),
        *_iter_rule_definitions(step.rule),
        *_iter_part_definitions(step),
    ]
    required = _find_required_quantities(definitions)
    function_hashes = [
        definition.function_hash
        for definition in sorted(definitions, key=lambda definition: definition.quantity)
        if definition.quantity in required
    ]
    traits = step.rule.traits
    initial_state = [(name, float(value)) for name, value in traits.state.items()]
    return compute_digest((function_hashes, traits.scale_free, initial_state))


def _iter_unit_definitions(step: StepGraph) -> Iterator[_Definition]:
    """Yield the teacher's activation, and the student's activation with its derivative."""
    teacher, activation = step.teacher.g, step.activation.g
    teacher_hash = hash_function(teacher) if teacher else _FROZEN["functions"]["identity"]
    has_labels = step.teacher.name in ("cluster", "data")
    yield _Definition("teacher_activity", teacher_hash, [] if has_labels else ["scaled_field"])
    if not activation:
        return
    yield _Definition("unit_activity", hash_function(activation), [])
    if slope_hash := _FROZEN["functions"].get(f"slope of {activation.name}"):
        yield _Definition("unit_slope", slope_hash, [])
        return
    yield from map(_Definition._make, _FROZEN["central_difference"])
    for side in ("above", "below"):
        yield _Definition(f"activity_{side}", hash_function(activation), [f"field_{side}"])


def _iter_rule_definitions(rule: Rule) -> Iterator[_Definition]:
    """Yield the rule's value, the changes of its state, its call for a head, and its window."""

    def get_inputs(function: ModelFunction, inputs: Iterable[str]) -> list[str]:
        user_defined = {*rule.parameter_defaults, *rule.traits.state}
        return _FROZEN["rule_inputs"].get(function.name, [*{*inputs} - user_defined])

    rule_hash, inputs = hash_function(rule.function), get_inputs(rule.function, rule.inputs)
    for quantity in ("f", *(f"own_{name}_change" for name in rule.traits.state)):
        yield _Definition(quantity, rule_hash, inputs)
    head_inputs = ["unit_activity" if name == "slope" else name for name in inputs]
    yield _Definition("head_delta", rule_hash, head_inputs)
    if rule.window:
        window_inputs = get_inputs(rule.window, rule.window_inputs)
        yield _Definition("window_low", hash_function(rule.window), window_inputs)


def _iter_part_definitions(step: StepGraph) -> Iterator[_Definition]:
    """Yield the parts' definitions. One named `number…` is repeated for each learnt scalar."""
    part_names = [step.student.name, *(part.name for part in step.parts)]
    scalars = [_LEARNT_SCALARS[name] for name in part_names if name in _LEARNT_SCALARS]
    for part_name in part_names:
        for quantity, function_hash, arguments in _FROZEN["parts"].get(part_name, ()):
            for scalar in scalars if quantity.startswith("number") else ["number"]:
                names = [name.replace("number", scalar) for name in (quantity, *arguments)]
                yield _Definition(names[0], function_hash, names[1:])


def _find_required_quantities(definitions: list[_Definition]) -> set[str]:
    """Return the outputs of a step with all quantities on which they depend."""
    required = {
        definition.quantity for definition in definitions if _is_output(definition.quantity)
    }
    while True:
        arguments = {
            name
            for definition in definitions
            if definition.quantity in required
            for name in definition.arguments
        }
        if "lam_hat" in arguments:  # this state is updated only if it is read
            arguments.add("lam_hat_change")
        if arguments <= required:
            return required
        required |= arguments


def _is_output(quantity: str) -> bool:
    """Return whether a simulation always reads `quantity`, if it is defined."""
    is_state_change = quantity.endswith("_change") and quantity != "lam_hat_change"
    return quantity in _OUTPUTS or is_state_change or "_from_" in quantity
