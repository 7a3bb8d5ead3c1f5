"""A teacher whose units have a general Gram matrix, B_m·B_n/N = Γ_mn."""

import math
from collections.abc import Collection
from typing import TYPE_CHECKING, cast

from ... import limits, parsing
from ...errors import BadInput
from ..effects import Effect
from ..part import TEACHER_SECTION, Parameter, Part

if TYPE_CHECKING:
    from ..model import Model
    from ..parameters import ModelParameters

_parse_gram_element = parsing.make_float_parser(-1e6, 1e6)


def _parse_gram(value: object) -> float | tuple[float, ...] | parsing.Matrix:
    """Parse `--teacher-gram` as a single number, a diagonal, or a matrix."""
    parsed = parsing.parse_inline_toml(value, "[[1,0.5],[0.5,2]]")
    if any(map(parsing.is_sequence, parsing.parse_list(parsed, limits.MAX_UNITS))):
        return parsing.parse_matrix(parsed, _parse_gram_element, limits.MAX_UNITS)
    return parsing.make_numbers_parser(_parse_gram_element, limits.MAX_UNITS)(parsed)


part = Part(
    Parameter(
        name="teacher_gram",
        default=None,
        parse=_parse_gram,
        help="Gram matrix of the teacher's weight vectors: a diagonal such as 1,2, or a matrix "
        "such as '[[1,0.5],[0.5,2]]'. Its size sets --teacher-units.",
        section=TEACHER_SECTION,
        symbol=r"\Gamma",
        metavar="MATRIX",
        annotation="float | str | Sequence[float] | Sequence[Sequence[float]]",
        resolved_type="float | tuple[float, ...] | Matrix | None",
    ),
    Parameter(
        name="teacher_overlap",
        default=0.0,
        parse=parsing.make_float_parser(-1, 1),
        help="Overlap between any two teacher units of norm 1, instead of --teacher-gram.",
        section=TEACHER_SECTION,
        symbol=r"\Gamma_{mn}",
        is_applicable=lambda model: model.parameters.teacher_units > 1,
    ),
    effects=Effect.WEIGHTED_TEACHER_UNITS,
)


def build_teacher_gram(model: "Model") -> parsing.Matrix:
    """Return Γ as a full matrix, from `--teacher-gram` or `--teacher-overlap`."""
    gram, overlap = model.parameters.teacher_gram, model.parameters.teacher_overlap
    if isinstance(gram, tuple) and isinstance(gram[0], tuple):
        return gram
    if gram is None:
        gram = (1.0,) * model.parameters.teacher_units
    diagonal = cast("tuple[float, ...]", gram if isinstance(gram, tuple) else (gram,))
    return tuple(
        tuple(squared_norm if column == row else overlap for column in range(len(diagonal)))
        for row, squared_norm in enumerate(diagonal)
    )


@part.define_teacher_scalar
def teacher_norm(model: "Model") -> list[float]:
    """Return the norm √Γ_mm of each teacher unit m, in units of √N."""
    return [math.sqrt(row[m]) for m, row in enumerate(build_teacher_gram(model))]


@part.define_quantity
def scaled_field(scaled_field: float, teacher_norm: float) -> float:
    """Multiply the input's component along a teacher unit by that unit's norm."""
    return teacher_norm * scaled_field


@part.add_default_setter
def _infer_teacher_unit_count(
    parameters: "ModelParameters", explicit_names: Collection[str]
) -> None:
    """Default the number of teacher units to the size of `--teacher-gram`."""
    gram = parameters.teacher_gram
    if gram is not None and "teacher_units" not in explicit_names:
        parameters.teacher_units = len(gram) if isinstance(gram, tuple) else 1


@part.add_stability_factor
def _compute_stability_factor(model: "Model") -> float:
    """Return the factor by which a polynomial unit's g′² grows at the largest teacher norm."""
    if model.parameters.teacher_gram is None:
        return 1.0
    max_squared_norm = max(1.0, *(max(row) for row in build_teacher_gram(model)))
    return float(max_squared_norm ** (model.activation.degree - 1))


@part.add_validator
def _validate_teacher_gram(model: "Model") -> None:
    """Require Γ to be an M × M Gram matrix of nonzero vectors."""
    from ..geometry import compute_teacher_factor

    gram, unit_count = build_teacher_gram(model), model.parameters.teacher_units
    model.validate_teacher_unit_option("--teacher-gram", len(gram))
    if len(gram[0]) != unit_count:
        raise BadInput(f"--teacher-gram is {len(gram)} × {len(gram[0])}, but must be square")
    min_squared_norm = min(row[m] for m, row in enumerate(gram))
    if min_squared_norm <= 0:
        raise BadInput(
            "the diagonal of --teacher-gram holds squared norms, so it must be above 0, "
            f"got {min_squared_norm:g}"
        )
    overlap = model.parameters.teacher_overlap
    if overlap * (unit_count - 1) < -1:
        raise BadInput(
            f"{unit_count} units need a --teacher-overlap of at least −1/{unit_count - 1}, "
            f"got {overlap:g}"
        )
    compute_teacher_factor(model)  # raises BadInput unless Γ is positive semidefinite
