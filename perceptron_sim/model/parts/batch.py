"""Mini-batches: a step sums the updates of `batch` examples, all computed from the same student.

engines/step.py accumulates the sum, so the quantities of a step still describe a single example.
"""

from typing import TYPE_CHECKING

from ... import limits, parsing
from ...errors import BadInput
from ..effects import Effect
from ..part import Parameter, Part

if TYPE_CHECKING:
    from ..model import Model

part = Part(
    Parameter(
        name="batch",
        default=1,
        parse=parsing.make_integer_parser(1, limits.MAX_BATCH_SIZE),
        help="Mini-batch size: the number of examples per step. Their updates are summed, not "
        "averaged.",
        symbol="b",
        metavar="B",
        annotation="int",
    ),
    is_discrete=True,
    effects=Effect.BATCHES,
)


@part.add_validator
def _validate_batch_compatibility(model: "Model") -> None:
    """Reject a part whose vectors need more from a batch than the sum of the updates of J.

    That applies to a vector with a separate update, to a coefficient `V_from_U` that is not
    constant, and to a quantity that reads the field of an auxiliary vector.
    """
    step = model.step
    separate_updates = filter(step.has_name, step.update_names[step.active_vector_count :])
    varying_coefficients = [
        name for name in step.mixing_names if step.has_name(name) and not step.is_constant(name)
    ]
    auxiliary_fields = {f"{name}_field" for name in step.vector_names[1:]}
    field_readers = [
        definition.results[0]
        for definition in step.all_definitions
        if not auxiliary_fields.isdisjoint(definition.arguments)
    ]
    if unsupported_names := [*separate_updates, *varying_coefficients, *field_readers]:
        name = unsupported_names[0]
        raise BadInput(
            f"--batch cannot be combined with {step.definitions[name][-1].part_name}, "
            f"whose {name} must be applied to each example separately"
        )
