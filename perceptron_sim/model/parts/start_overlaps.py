"""Initial weights that are specified by all their overlaps, J_k·B_m/N and J_k·J_l/N."""

from collections.abc import Collection, Mapping
from typing import TYPE_CHECKING

from ... import limits, parsing
from ...errors import BadInput, format_suggestion
from ..effects import Effect
from ..part import Parameter, Part, StateVariable

if TYPE_CHECKING:
    from ..model import Model
    from ..parameters import ModelParameters

_OVERLAP_KEYS = ("overlap_teacher", "overlap_student")
_START_EXAMPLE = "{overlap_teacher=[[0.1]], overlap_student=[[0.5]]}"
_parse_overlap = parsing.make_float_parser(-1e30, 1e30)


def _parse_initial_overlaps(value: object) -> dict[str, parsing.Matrix]:
    """Parse `--start`: a table with the matrix `overlap_student`, and optionally `overlap_teacher`.

    The keys of the result are sorted, so that their order does not affect `model_hash`.
    """
    table = parsing.parse_inline_toml(value, _START_EXAMPLE)
    if not isinstance(table, Mapping):
        raise ValueError(
            f"must be a table such as {_START_EXAMPLE}, not {parsing.format_value(value)}"
        )
    matrices = {}
    for raw_key, rows in table.items():
        key = parsing.normalize_name(str(raw_key)).replace("-", "_")
        if key not in _OVERLAP_KEYS:
            raise ValueError(
                f"has no {parsing.format_value(raw_key)}; {format_suggestion(key, _OVERLAP_KEYS)}"
            )
        try:
            matrices[key] = parsing.parse_matrix(rows, _parse_overlap, limits.MAX_UNITS)
        except ValueError as error:
            raise ValueError(f"has an {key} that {error}") from None
    if "overlap_student" not in matrices:
        raise ValueError(f"needs overlap_student, as in {_START_EXAMPLE}")
    return dict(sorted(matrices.items()))


def _compute_initial_q(model: "Model") -> list[float]:
    """Return each unit's initial Q, from the vectors that are constructed for `--start`."""
    from ..geometry import factorize_initial_overlaps

    components, residuals = factorize_initial_overlaps(model)
    return ((components * components).sum(axis=1) + (residuals * residuals).sum(axis=1)).tolist()


part = Part(
    Parameter(
        name="start",
        default=None,
        parse=_parse_initial_overlaps,
        help="Matrices of initial overlaps, instead of --q0 and --r0. Write a [start] table in a "
        f"config, or '{_START_EXAMPLE}'. Their size sets --units.",
        metavar="TABLE",
        annotation="str | Mapping[str, object]",
        resolved_type="dict[str, Matrix] | None",
    ),
    states=[
        StateVariable(
            name="explicit_initial_q",
            get_initial_value=_compute_initial_q,
            is_omitted_if_unused=True,
        )
    ],
    effects=Effect.EXPLICIT_INITIAL_OVERLAPS,
)


@part.define_quantity
def initial_q(explicit_initial_q: float) -> float:
    """Return the unit's Q at α = 0. It is a state variable, since it may differ between units."""
    return explicit_initial_q


@part.add_default_setter
def _infer_unit_count(parameters: "ModelParameters", explicit_names: Collection[str]) -> None:
    """Default the number of student units to the size of `overlap_student` in `--start`."""
    if parameters.start and "units" not in explicit_names:
        parameters.units = len(parameters.start["overlap_student"])


@part.add_validator
def _validate_initial_overlaps(model: "Model") -> None:
    """Require matrices of the model's shape, and initial norms from which the student can learn."""
    parameters = model.parameters
    assert parameters.start is not None
    unit_count, teacher_unit_count = parameters.units, parameters.teacher_units
    for key, rows in parameters.start.items():
        column_count = unit_count if key == "overlap_student" else teacher_unit_count
        if (len(rows), len(rows[0])) != (unit_count, column_count):
            raise BadInput(
                f"the {key} of --start is {len(rows)} × {len(rows[0])}, but with K = {unit_count} "
                f"units and M = {teacher_unit_count} teacher units it must be "
                f"{unit_count} × {column_count}"
            )
    squared_norms = _compute_initial_q(model)
    if model.rule.traits.q0 == 0 and any(squared_norms):
        raise BadInput(f"rule {model.rule.name} must start from J = 0; drop --start")
    # Normalization divides by the norm of each unit. Otherwise one nonzero unit is enough.
    is_nonzero = all(squared_norms) if parameters.normalize else any(squared_norms)
    if not is_nonzero and (reason := model.nonzero_init_reason):
        raise BadInput(f"{reason}; give --start an overlap_student above 0")
