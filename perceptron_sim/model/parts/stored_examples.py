"""Examples that are stored and reused: a training set that each student draws, or a data file."""

from typing import TYPE_CHECKING

from ... import limits, parsing
from ...data.source import parse_source
from ...errors import BadInput
from ..effects import Effect
from ..part import INPUTS_SECTION, Parameter, Part

if TYPE_CHECKING:
    from ..model import Model


def _parse_column(value: object) -> str:
    """Return a column's name or index as a string. It is resolved when the table is read."""
    return str(value).strip()


def _parse_columns(value: object) -> tuple[str, ...]:
    """Return a list of columns' names or indices as strings."""
    return tuple(map(_parse_column, parsing.parse_list(value, limits.MAX_IGNORED_COLUMNS)))


def _has_data(model: "Model") -> bool:
    return model.data is not None


part = Part(
    Parameter(
        name="training_set",
        default=None,
        parse=parsing.make_float_parser(0, 1e9, exclude_min=True),
        help="Learn from a fixed training set: each student draws P·N examples with their noisy "
        "labels once, and reuses them.",
        section=INPUTS_SECTION,
        symbol="P",
        metavar="P",
    ),
    Parameter(
        name="data",
        default=None,
        parse=parse_source,
        help="Data file: a table (.csv, .tsv), or arrays such as x_train, y_train, x_test and "
        "y_test in .npz, HDF5, netCDF or .mat. It sets the input dimension N.",
        section=INPUTS_SECTION,
        metavar="FILE",
        annotation="str | os.PathLike[str] | Mapping[str, object]",
        resolved_type="DataSource | None",
    ),
    Parameter(
        name="label_column",
        default=None,
        parse=_parse_column,
        help="The column of a table that holds the labels: a name, or an index from 0. By default "
        "the column named label, class, target or y, and otherwise the last. Several columns are "
        "read as one-hot labels.",
        section=INPUTS_SECTION,
        metavar="NAME",
        annotation="str | int",
        resolved_type="str | None",
        is_applicable=_has_data,
    ),
    Parameter(
        name="ignore_columns",
        default=None,
        parse=_parse_columns,
        help="Columns of a table that are not inputs: names, or indices from 0. A column of row "
        "numbers is ignored by default; the value none keeps it.",
        section=INPUTS_SECTION,
        metavar="NAME,…",
        annotation="str | int | Sequence[str | int]",
        resolved_type="tuple[str, ...] | None",
        is_applicable=_has_data,
    ),
    Parameter(
        name="header",
        default=None,
        parse=parsing.parse_boolean,
        help="Whether the first row of a table holds column names. By default it is detected.",
        section=INPUTS_SECTION,
        metavar="",
        annotation="bool",
        is_applicable=_has_data,
    ),
    Parameter(
        name="order",
        default=None,
        parse=parsing.make_choice_parser("random", "shuffled", "fixed"),
        help="Order of stored examples: random (sampled with replacement; the default for "
        "--training-set), shuffled (in each epoch; the default for --data) or fixed.",
        section=INPUTS_SECTION,
        metavar="ORDER",
        annotation="str",
        resolved_type="str",
        is_applicable=lambda model: model.stores_examples,
    ),
    Parameter(
        name="raw_inputs",
        default=False,
        parse=parsing.parse_boolean,
        help="Use a data file's inputs without centring and scaling them.",
        section=INPUTS_SECTION,
        metavar="",
        annotation="bool",
        is_applicable=_has_data,
    ),
    Parameter(
        name="standardize",
        default=False,
        parse=parsing.parse_boolean,
        help="Scale each input column of a data file to variance 1, instead of scaling all columns "
        "by one factor.",
        section=INPUTS_SECTION,
        metavar="",
        annotation="bool",
        is_applicable=_has_data,
    ),
    effects=Effect.REUSED_EXAMPLES,
)


@part.add_validator
def _validate_stored_examples(model: "Model") -> None:
    """Require one source of examples of a valid size, and noise that can be stored with them."""
    parameters, example_count = model.parameters, model.stored_example_count
    if parameters.training_set and parameters.data:
        raise BadInput("give --training-set or --data, not both")
    if parameters.training_set and not 1 <= example_count <= limits.MAX_STORED_EXAMPLES:
        raise BadInput(
            f"--training-set {parameters.training_set:g} is {example_count:,} examples at "
            f"N = {parameters.n}; it must be from 1 to {limits.MAX_STORED_EXAMPLES:,}"
        )
    scheduled_noise = [name for name in ("lam", "omega", "sigma") if name in model.schedules]
    if model.stores_examples and scheduled_noise:
        raise BadInput(
            f"stored examples keep their noisy labels, so {scheduled_noise[0]} cannot be scheduled"
        )
    if parameters.data and parameters.omega < 1:
        raise BadInput(
            f"--omega {parameters.omega:g} needs randomly drawn inputs, not a data file; "
            "give --omega 1, and use --sigma or --lam"
        )
