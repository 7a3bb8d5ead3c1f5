"""Reject the definitions of a part that would be ignored, or that would discard another part's."""

from ..errors import BadInput, format_suggestion
from .composer import QuantityDefinition
from .effects import Effect
from .rule import RULE_INPUTS
from .step import NAMED_CONSTANTS, StepGraph

# These determine the distributions of the label and of the teacher's drift. The engines sample from
# those distributions, while the theory and the error estimators integrate over them with separate
# code, which would not follow a new definition.
_PROTECTED_QUANTITIES = {
    *NAMED_CONSTANTS,
    "teacher_field",
    "noisy_teacher_field",
    "noisy_target",
    "noisy_class",
    "label",
    "field",
    "output",
}
# A part with one of these effects may define protected quantities, because the theory and the error
# estimators implement exactly these changes to the distributions.
_DISTRIBUTION_EFFECTS = Effect.TEACHER_FIELD_NOISE | Effect.TARGET_NOISE | Effect.TEACHER_DRIFT


def validate_parts(step: StepGraph) -> None:
    """Raise `BadInput` if a part's definition in `step` would be ignored or discards another."""
    read_names = _collect_read_names(step)
    parts_by_name = {part.name: part for part in step.parts}
    for definition in step.all_definitions:
        part = parts_by_name.get(definition.part_name)
        if part is None:  # the definition belongs to an activation, the rule or the student type
            continue
        if not (part.is_always_active or part.effects & _DISTRIBUTION_EFFECTS):
            _validate_quantity_name(definition, read_names)
        _validate_refinement(definition, step)


def _collect_read_names(step: StepGraph) -> set[str]:
    """Return the names that the engines, the theory, a rule or another definition can read."""
    names = {*step.learning_quantities, *NAMED_CONSTANTS, *RULE_INPUTS}
    names |= {"rescaling_rate", "initial_q"}
    names |= {f"{state.name}_change" for part in step.parts for state in part.states}
    for definition in step.all_definitions:
        names |= {*definition.arguments.values()} - {*definition.results}
    return names


def _validate_quantity_name(definition: QuantityDefinition, read_names: set[str]) -> None:
    """Raise `BadInput` if the defined quantity is protected, or is not in `read_names`."""
    name = definition.results[0]
    if name in _PROTECTED_QUANTITIES:
        raise BadInput(
            f"part {definition.part_name} defines {name}, which the theory and the error "
            "estimators would ignore; refine response, target, activity or update instead"
        )
    if name not in read_names:
        raise BadInput(
            f"part {definition.part_name} defines {name}, which nothing reads; "
            f"{format_suggestion(name, sorted(read_names))}"
        )


def _validate_refinement(definition: QuantityDefinition, step: StepGraph) -> None:
    """Raise `BadInput` if `definition` ignores the value that an earlier part computed.

    Definitions of the basic model may be replaced: those of the activations, the rule, the student
    type and the parts without effects.
    """
    name = definition.results[0]
    if name in definition.arguments.values():
        return
    definitions = step.definitions[name]
    earlier_parts = {earlier.part_name for earlier in definitions[: definitions.index(definition)]}
    parts_with_effects = {part.name for part in step.parts if part.effects is not Effect.NONE}
    if discarded_parts := earlier_parts & parts_with_effects:
        raise BadInput(
            f"part {definition.part_name} defines {name}, which discards what "
            f"{' and '.join(sorted(discarded_parts))} computed; "
            f"take {name} as an argument, and refine it"
        )
