"""The declaration of all options. option_parsing.py parses a set of them.

Each option is a command-line flag, a TOML key and a Python keyword. The model's options are
declared in model/parts, and all others here.
"""

from collections.abc import Callable, Collection, Container, Mapping
from functools import partial
from pathlib import Path
from typing import TYPE_CHECKING, Literal, TypedDict, cast, overload

from .. import limits, parsing
from ..engines import selection as engines
from ..formulas import Formula
from ..model.conditions import PassageCondition, parse_conditions
from ..model.defaults import DERIVED_DEFAULTS, INITIAL_CONDITION_NAMES
from ..model.part import INPUTS_SECTION, LEARNING_SECTION, TEACHER_SECTION, Parameter
from ..model.parts import PARAMETERS
from ..parsing import (
    FunctionReference,
    Parser,
    make_choice_parser,
    make_float_parser,
    make_integer_parser,
    parse_boolean,
)
from .scenarios import SCENARIOS

if TYPE_CHECKING:
    from ..data.examples import PreparedData
    from ..data.source import DataSource
    from ..model.activation import Activation
    from ..model.mixture import Cluster
    from ..model.rule import Rule


class ParsedOptions(TypedDict, total=False):
    """The options that were set explicitly, after parsing. `get_option` supplies the defaults.

    Every parameter of the model may be present. Only those that are read by name before the model
    is built are declared here; `Model.parameters` has the types of all of them.
    """

    scenario: str
    # The three tables map the name of an option or of a rule's parameter to a value. Swept and
    # scheduled values are parsed in parameter_tables.py, once the rules are known.
    sweep: dict[str, object]
    schedule: dict[str, object]
    set: dict[str, object]
    point_defaults: dict[str, list[float]]

    alpha_max: float
    points: int
    spacing: str
    alphas: list[float]
    passage: tuple[PassageCondition, ...]

    students: int
    seed: int
    engine: str
    no_skip: bool
    stop: bool
    means_only: bool
    save_weights: bool
    no_theory: bool
    data_hash: str

    config: Path
    output: Path
    force: bool
    quiet: bool

    device: str
    threads: int
    shard: tuple[int, int]
    time_limit: float  # seconds
    checkpoint_every: float  # seconds

    # Parameters of the model. A caller may replace a function or the data by its loaded form.
    n: int
    rule: "FunctionReference | Rule"
    teacher: "FunctionReference | Activation"
    activation: "FunctionReference | Activation"
    cluster: "tuple[Cluster, ...] | Formula"
    data: "DataSource | PreparedData"
    raw_inputs: bool
    standardize: bool
    label_column: str
    ignore_columns: tuple[str, ...]
    header: bool

    # These are not options. config_file.py adds them when `config` is a stored result.
    stored_release: int  # the major version of psim that wrote the result
    stored_data_hash: str | None  # the hash of its data, if `data` or its reading is overridden


TableName = Literal["set", "sweep", "schedule"]
NameFormatter = Callable[[str], str]  # spells an option's name as a flag, a key or a keyword

# The titles of the sections of --help, apart from those that hold the model's parameters.
STUDY_SECTION = "Scenario, sweeps and schedules"
RECORDING_SECTION = "Training length and recording"
SIMULATION_SECTION = "Simulation"
OUTPUT_SECTION = "Files and messages"
JOB_SECTION = "Hardware, shards and checkpoints"
_SECTION_ORDER = (
    STUDY_SECTION,
    TEACHER_SECTION,
    INPUTS_SECTION,
    LEARNING_SECTION,
    RECORDING_SECTION,
    SIMULATION_SECTION,
    OUTPUT_SECTION,
    JOB_SECTION,
)
_PATH_ANNOTATION = "str | os.PathLike[str]"
_SCHEDULE_ANNOTATION = "str | Sequence[Sequence[float]]"


def _make_option(
    section: str,
    name: str,
    parse: Parser[object],
    metavar: str,
    annotation: str,
    help: str,
    default: object = None,
) -> Parameter:
    """Declare an option. `annotation` is the type of its Python keyword."""
    return Parameter(name, default, parse, help, section, metavar=metavar, annotation=annotation)


def _make_boolean_option(section: str, name: str, help: str) -> Parameter:
    return _make_option(section, name, parse_boolean, "", "bool", help, False)


def get_number_parser(name: str) -> Parser[float]:
    """Return the parser of the model's parameter `name`, which must take a single number."""
    return cast(Parser[float], PARAMETERS[name].parse)


def _parse_point_defaults(value: object) -> dict[str, list[float]]:
    """Parse a table of derived defaults, each with one value for each point of a sweep.

    A NaN is preserved. It means that the default is derived at that point as usual.
    """
    valid_names = (*DERIVED_DEFAULTS, *INITIAL_CONDITION_NAMES)
    table = parsing.parse_inline_toml(value, "{rate=[1,0.5]}")
    if not (isinstance(table, Mapping) and table.keys() <= {*valid_names}):
        raise ValueError(
            f"must be a table of {', '.join(valid_names)}, not {parsing.format_value(value)}"
        )

    def parse_entry(name: str, entry: object) -> float:
        if entry != entry:  # NaN
            return cast(float, entry)
        # The second parser rejects r0 = "random".
        return make_float_parser()(PARAMETERS[name].parse(entry))

    return {
        name: [
            parse_entry(name, entry)
            for entry in parsing.parse_list(column, limits.MAX_SWEEP_POINTS)
        ]
        for name, column in table.items()
    }


# fmt: off
_NON_MODEL_OPTIONS = (
    _make_option(STUDY_SECTION, "scenario", make_choice_parser(*SCENARIOS), "NAME", "str",
        f"The learning problem, which is a set of defaults: {', '.join(SCENARIOS)}."),
    _make_option(STUDY_SECTION, "sweep", parsing.parse_assignments, "NAME=…",
        "Mapping[str, object]",
        "Run several values of a model option or a rule's parameter, as NAME=a,b,c or "
        "NAME=start:stop:count[:log]. Numeric options can be swept, and so can rule, teacher, "
        "activation, inputs and order. Several sweeps form a grid, whose points use the same "
        "random numbers."),
    _make_option(STUDY_SECTION, "schedule", parsing.parse_assignments, "NAME=A:X,…",
        f"Mapping[str, {_SCHEDULE_ANNOTATION}]",
        "Piecewise-constant values of a noise level, a rate, a decay or a rule's parameter, as "
        "α:value pairs: rate=0:1,20:0.1."),
    _make_option(STUDY_SECTION, "lam_schedule",
        partial(parsing.parse_schedule, parse_element=get_number_parser("lam")), "A:L,…",
        _SCHEDULE_ANNOTATION,
        "Piecewise-constant label noise λ, as α:λ pairs: 0:0.2,20:0.05."),
    _make_option(STUDY_SECTION, "point_defaults", _parse_point_defaults, "TABLE",
        "str | Mapping[str, Sequence[float]]",
        "The derived defaults (rate, bias_rate, q0, r0) at each point of a sweep, as in "
        "'{rate=[1,0.5]}'. psim sets this when it merges or replays results."),
    _make_option(LEARNING_SECTION, "set", parsing.parse_assignments, "NAME=X",
        "Mapping[str, float]",
        "Set a parameter of a user-defined learning rule."),

    _make_option(RECORDING_SECTION, "alpha_max",
        make_float_parser(0, limits.MAX_ALPHA, exclude_min=True), "X", "float",
        "Length of training, as α = number of examples / N.", 100.0),
    _make_option(RECORDING_SECTION, "points",
        make_integer_parser(1, limits.MAX_RECORDED_POINTS), "COUNT", "int",
        "Number of α values at which the curves are recorded.", 50),
    _make_option(RECORDING_SECTION, "spacing", make_choice_parser("log", "linear"), "TYPE", "str",
        "Spacing of the recorded α: log (from α = 0.1) or linear.", "log"),
    _make_option(RECORDING_SECTION, "alphas", parsing.parse_alphas, "A,B,…",
        "str | Iterable[float]",
        "The α values to record, instead of --alpha-max, --points and --spacing."),
    _make_option(RECORDING_SECTION, "passage", parse_conditions, "CONDITION", "str | Sequence[str]",
        "Record first-passage times: the α at which each student first satisfies a condition, "
        "such as 'r>0.5'."),

    _make_option(SIMULATION_SECTION, "students",
        make_integer_parser(1, limits.MAX_STUDENTS), "COUNT", "int",
        "Number of independent runs to average over, at each point of a sweep. The default is 1 "
        "if the model is deterministic.", 100),
    _make_option(SIMULATION_SECTION, "seed",
        make_integer_parser(0, limits.MAX_SEED), "SEED", "int | str",
        "Random seed. By default a new one is drawn, printed and stored."),
    _make_option(SIMULATION_SECTION, "engine",
        make_choice_parser("auto", *engines.ENGINE_NAMES), "NAME", "str",
        "weights simulates the N-dimensional vectors, and overlaps only their order parameters. "
        "auto selects overlaps wherever that is exact, unless weights are saved.", "auto"),
    _make_boolean_option(SIMULATION_SECTION, "no_skip",
        "Draw every example, instead of skipping those for which the rule makes no update."),
    _make_boolean_option(SIMULATION_SECTION, "stop",
        "Stop each student once it has satisfied every --passage condition."),
    _make_boolean_option(SIMULATION_SECTION, "means_only",
        "Store only means and standard errors, without the curves of individual students."),
    _make_boolean_option(SIMULATION_SECTION, "save_weights",
        "Store the weight vectors of every teacher and of every final student."),
    _make_boolean_option(SIMULATION_SECTION, "no_theory",
        "Do not solve the N → ∞ theory."),
    _make_option(SIMULATION_SECTION, "data_hash", str, "HASH", "str",
        "Reject the data file unless its content has this hash. Results and submitted jobs "
        "record it."),

    _make_option(OUTPUT_SECTION, "config", parsing.parse_path, "FILE", _PATH_ANNOTATION,
        "A TOML file of options, or a result file to run again. Other options override it."),
    _make_option(OUTPUT_SECTION, "output", parsing.parse_path, "FILE", _PATH_ANNOTATION,
        "The HDF5 file to write."),
    _make_boolean_option(OUTPUT_SECTION, "force", "Overwrite an existing output file."),
    _make_boolean_option(OUTPUT_SECTION, "quiet", "Print only warnings and errors."),

    _make_option(JOB_SECTION, "device", make_choice_parser(*engines.DEVICES), "NAME", "str",
        "cpu, or gpu for the first visible NVIDIA GPU.", "cpu"),
    _make_option(JOB_SECTION, "threads", make_integer_parser(1, limits.MAX_THREADS), "COUNT", "int",
        "Number of threads. By default, one for each CPU that this process may use."),
    _make_option(JOB_SECTION, "shard", parsing.parse_shard, "I/K", "str",
        "Run only shard I of K, counting from 0; psim merge joins the shards. Requires --seed."),
    _make_option(JOB_SECTION, "time_limit", parsing.parse_duration, "TIME", "str",
        "Save a checkpoint and stop after this wall-clock time: 20m, 2h or H:MM:SS."),
    _make_option(JOB_SECTION, "checkpoint_every", parsing.parse_duration, "TIME", "str",
        "Wall-clock time between checkpoints.", "5m"),
)
# fmt: on

# All options by name, in the order of --help.
OPTIONS: dict[str, Parameter] = {
    option.name: option
    for option in sorted(
        (*PARAMETERS.values(), *_NON_MODEL_OPTIONS),
        key=lambda option: (_SECTION_ORDER.index(option.section), not option.is_always_reported),
    )
}
TABLE_OPTIONS: tuple[TableName, ...] = ("set", "sweep", "schedule")
REPEATABLE_OPTIONS = (*TABLE_OPTIONS, "passage")
FUNCTION_OPTIONS = [
    name for name, parameter in PARAMETERS.items() if parameter.parse is parsing.parse_function
]
# The options that can be swept although their values are names.
CATEGORICAL_OPTIONS = ("rule", "teacher", "activation", "inputs", "order")
_NUMERIC_OPTIONS = [
    name
    for name, parameter in PARAMETERS.items()
    if parameter.annotation.startswith(("float", "int"))
]
SWEEPABLE_OPTIONS = [*CATEGORICAL_OPTIONS, *_NUMERIC_OPTIONS]
# The options whose values may contain formulas in n.
FORMULA_OPTIONS = {*_NUMERIC_OPTIONS, "start", "cluster", "lam_schedule"}
# Each pair holds two alternatives: an option from one set excludes all options of the other.
MUTUALLY_EXCLUSIVE_OPTIONS = (
    ({"alphas"}, {"alpha_max", "points", "spacing"}),
    ({"cluster"}, {"rho", "eta", "balance", "clusters"}),
    ({"teacher_gram"}, {"teacher_overlap"}),
    ({"start"}, {"q0", "r0"}),
)
# These options cannot be swept or scheduled, so in a table their names denote a rule's parameter.
NAMES_ALLOWED_IN_RULES = {"device", "passage", "stop"}
# The sections and options that do not apply to `theory` and to `tune`.
EXCLUDED_FROM_THEORY = (SIMULATION_SECTION, JOB_SECTION)
EXCLUDED_FROM_TUNE = (
    RECORDING_SECTION,
    "sweep",
    "point_defaults",
    "shard",
    "stop",
    "means_only",
    "save_weights",
    "time_limit",
    "checkpoint_every",
)


def select_options(excluded: Collection[str]) -> list[Parameter]:
    """Return the declarations of all options whose name and section are not in `excluded`."""
    return [
        option
        for option in OPTIONS.values()
        if option.name not in excluded and option.section not in excluded
    ]


def format_flag(name: str) -> str:
    return "--" + name.replace("_", "-")


def normalize_key(name: str) -> str:
    """Return a flag or a key spelt as a Python keyword: `--Alpha-Max` becomes `alpha_max`."""
    return parsing.normalize_name(name).lstrip("-").replace("-", "_")


def canonicalize_name(name: str) -> str:
    """Normalise any spelling of an option's name. Other names, such as a rule's, are unchanged."""
    key = normalize_key(name)
    return key if key in OPTIONS else name


def is_integer_option(name: str) -> bool:
    return name in OPTIONS and OPTIONS[name].annotation == "int"


_BooleanOptionName = Literal[
    "no_skip", "stop", "means_only", "save_weights", "no_theory", "force", "quiet"
]


@overload
def get_option(options: ParsedOptions, name: _BooleanOptionName) -> bool: ...
@overload
def get_option(options: ParsedOptions, name: Literal["points", "students"]) -> int: ...
@overload
def get_option(options: ParsedOptions, name: Literal["alpha_max", "checkpoint_every"]) -> float: ...
@overload
def get_option(options: ParsedOptions, name: Literal["spacing", "engine", "device"]) -> str: ...
@overload
def get_option(options: ParsedOptions, name: str) -> object: ...
def get_option(options: ParsedOptions, name: str) -> object:
    """Return the explicit value of an option, or else its default, which may be None.

    This is not for the model's parameters, whose defaults depend on the scenario.
    """
    option = OPTIONS[name]
    if name in options or option.default is None:
        return options.get(name)
    return option.parse(option.default)


def get_swept_functions(options: ParsedOptions, role: str) -> list[FunctionReference]:
    """Return the swept values of `role`, one of FUNCTION_OPTIONS, or [] if it is not swept."""
    return cast(list[FunctionReference], options.get("sweep", {}).get(role, []))


def drop_options(options: ParsedOptions, names: Container[str]) -> ParsedOptions:
    """Return a shallow copy of `options` without the keys in `names`."""
    return cast(
        ParsedOptions, {name: value for name, value in options.items() if name not in names}
    )


def replace_options(options: ParsedOptions, values: Mapping[str, object]) -> ParsedOptions:
    """Return a shallow copy of `options` with parsed `values`, whose names mypy cannot check."""
    return cast(ParsedOptions, {**options, **values})
