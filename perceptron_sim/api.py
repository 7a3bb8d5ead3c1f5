"""The Python interface. It runs the same code as the commands, and works on xarray datasets."""

import inspect
import logging
import math
import os
import re
import textwrap
from collections.abc import Callable, Collection, Iterator, Mapping, Sequence
from contextlib import contextmanager
from typing import TYPE_CHECKING, Literal, Unpack, cast

from xarray import Dataset

from . import parsing
from .analysis import stored_theory
from .config.config_file import apply_config_file
from .config.configuration import Configuration
from .config.option_parsing import parse_options
from .config.options import (
    CATEGORICAL_OPTIONS,
    EXCLUDED_FROM_THEORY,
    EXCLUDED_FROM_TUNE,
    OPTIONS,
    ParsedOptions,
    get_option,
    select_options,
)
from .config.resolution import resolve_configuration
from .errors import BadInput, PsimError
from .execution import destination, job
from .execution.cancellation import StopController
from .execution.progress import is_stderr_interactive
from .files import check_writable
from .keywords import Options
from .model.builder import resolve_activation, resolve_rule
from .results import saving, storage
from .results.dataset import convert_dataset_to_result, convert_result_to_dataset, load_dataset
from .results.result import Result

if TYPE_CHECKING:
    from matplotlib.axes import Axes

log = logging.getLogger(__package__)
FilePath = str | os.PathLike[str]
StatisticName = Literal["mean", "median", "var", "bias"]
FitModelName = Literal["power", "log", "exp"]

_MAX_LOGGED_FAILURES = 3
_DOCSTRING_WIDTH = 92
_KEYWORD_BY_FLAG = {"from": "start", "to": "end"}  # `from` is reserved in Python
_MAPPING_KEYWORDS = ("set", "sweep", "schedule", "over", "where", "against")
# The options whose value is one of a fixed set of names.
_CHOICE_OPTIONS = (*CATEGORICAL_OPTIONS, "scenario", "spacing", "engine", "device")


def simulate(**options: Unpack[Options]) -> Dataset:
    """Simulate independent students, and return their learning curves with the N → ∞ theory.

    >>> curves = simulate(scenario="output-noise", lam=0.1, sweep={"n": [100, 1000]})

    No file is written unless `output` is given. Invalid options raise BadInput, which is a
    ValueError, and a failed run raises PsimError. If only some points of a sweep fail, their values
    are NaN, the variable `failure` gives the cause, and a warning is logged.
    """
    return _run_configuration(options, theory_only=False)


def solve_theory(**options: Unpack[Options]) -> Dataset:
    """Return only the N → ∞ learning curves: `eps_g_theory` and the other `*_theory` variables.

    >>> curves = solve_theory(scenario="clustered", rule="adatron", alpha_max=1e4)
    """
    return _run_configuration(options, theory_only=True)


def tune(
    *, over: Mapping[str, object], at: float, stages: int = 1, **options: Unpack[Options]
) -> Dataset:
    """Return the parameter values that minimise ε_g at α = `at`, and the minimum as `eps_g`.

    >>> best = tune(scenario="regression", over={"rate": (0.01, 2, "log")}, at=20, stages=4)

    `over` gives each parameter's search range. With `average`, the objective is `eps_averaged`,
    and both errors are returned. With several `stages`, each parameter becomes a schedule along
    `alpha`, the α at which each value takes effect.

    The error comes from the theory, or from seeded simulations if there is no theory or if
    `no_theory` is set. `output` writes the best model as a config file.
    """
    from .analysis import tuning

    with _use_python_reporting(options.get("quiet")):
        parsed_options = _load_options(options)
        # The `output` of a config file names a result, so only the keyword counts here.
        config_path = parsed_options["output"] if "output" in options else None
        if config_path:
            tuning.check_config_path(config_path, get_option(parsed_options, "force"))
        ranges = dict(parsing.parse_value(parsing.parse_assignments, over, "over"))
        optimum = tuning.tune_parameters(parsed_options, ranges, at, stages)
        for name in optimum.on_a_bound:
            log.warning("the best %s lies on a bound of its range; a wider one may do better", name)
        if config_path:
            tuning.write_config(optimum, config_path)
        return optimum.to_dataset()


def load(path: FilePath) -> Dataset:
    """Read a result file into memory. A missing, corrupt or non-psim file raises BadInput."""
    return load_dataset(parsing.parse_required_value(parsing.parse_path, path, "path"))


def save(dataset: Dataset, path: FilePath, *, force: bool = False) -> None:
    """Write a result, or any slice of one, in psim's format. `force` replaces an existing file."""
    with _use_python_reporting():
        output_path = parsing.parse_required_value(parsing.parse_path, path, "path")
        result = convert_dataset_to_result(dataset)
        check_writable(output_path)
        if output_path.exists() and not force:
            raise BadInput(f"{output_path} exists; choose another path, or replace it with --force")
        saving.save_result(result, output_path, force)


def compare(dataset: Dataset, tolerance: float | None = None) -> Dataset:
    """Test the simulated ε_g against the theory. `passed` holds the outcome at each sweep point.

    `tolerance` is the relative deviation that is allowed for finite-size effects. By default it is
    estimated from the spread over students.
    """
    from .analysis.comparison import compare_with_theory

    with _use_python_reporting():
        return compare_with_theory(dataset, tolerance)


def fit(
    dataset: Dataset,
    y: str = "eps_g",
    *,
    stat: StatisticName = "mean",
    against: str = "alpha",
    at: float | None = None,
    start: float | None = None,
    end: float | None = None,
    law: FitModelName = "power",
    where: Mapping[str, object] | None = None,
) -> Dataset:
    """Fit a function of x to a statistic of an observable.

    Args:
        dataset: a result.
        y: the observable.
        stat: its statistic over students. "bias" is the mean minus the theory.
        against: the variable x, which is α, another observable or a swept option.
        at: the α at which `y` is taken, if x is a swept option.
        start: the lower end of the fit window. For α, the default window is the last decade.
        end: the upper end of the fit window.
        law: "power" for prefactor · x^exponent, "log" for intercept + slope · ln x, or "exp" for
            prefactor · exp(slope · x).
        where: the values to select along swept options, students, units, tasks or conditions.

    Returns:
        The fitted coefficients, their errors, and a `verdict` on whether the function fits.
    """
    from .analysis.fitting import fit_dataset

    with _use_python_reporting():
        selection = dict(parsing.parse_value(parsing.parse_assignments, where or {}, "where"))
        report = fit_dataset(dataset, y, stat, against, at, start, end, law, selection)
        for note in report.attrs["notes"].splitlines():
            log.warning("%s", note)
        return report


def align(dataset: Dataset, activation: str | Callable[[float], float] | None = None) -> Dataset:
    """Return the dataset with each student's hidden units matched to the teacher's.

    Units are permuted and their signs flipped, as far as that leaves the student's function
    unchanged, and the means are recomputed. A result that was loaded from a file does not contain
    a user-defined activation, so pass that as `activation`.
    """
    from .analysis.alignment import align_units
    from .plots.options import resolve_functions

    with _use_python_reporting():
        return align_units(dataset, resolve_functions("activation", activation))


def plot(
    dataset: Dataset | Sequence[Dataset],
    ax: "Axes | None" = None,
    *,
    y: str = "eps_g",
    stat: StatisticName = "mean",
    kind: Literal["auto", "curves", "sweep", "map", "histogram"] = "auto",
    against: str | None = None,
    at: float | None = None,
    where: Mapping[str, object] | None = None,
    fit: bool = False,
    law: FitModelName | None = None,
    align: bool = False,
    no_theory: bool = False,
    xscale: Literal["linear", "log"] | None = None,
    yscale: Literal["linear", "log"] | None = None,
    xlim: tuple[float, float] | None = None,
    ylim: tuple[float, float] | None = None,
    size: tuple[float, float] | None = None,
    label: str | Sequence[str] | None = None,
    title: str | None = None,
    rule: str | Callable[..., object] | None = None,
    teacher: str | Callable[[float], float] | None = None,
    activation: str | Callable[[float], float] | None = None,
    **line_style: object,
) -> "Axes":
    """Plot one or several datasets as `psim plot` does, on `ax` or on a new pyplot figure.

    `label` names each curve, and `size` is in inches. For a result that was loaded from a file,
    pass a user-defined `rule`, `teacher` or `activation` again, so that the theory can be solved
    between the stored values. `color`, `marker`, `markersize`, `linestyle`, `linewidth`, `alpha`
    and `zorder` are passed to matplotlib.
    """
    # This comes first, while the only local variables are the arguments.
    raw_options = locals() | line_style
    for name in ("dataset", "ax", "line_style"):
        del raw_options[name]

    from matplotlib import rc_context

    from .plots import style
    from .plots.options import parse_plot_options
    from .plots.plotting import plot_datasets

    with _use_python_reporting():
        plot_options = parse_plot_options(raw_options)
        if isinstance(dataset, list | tuple):
            datasets = {f"dataset {number}": item for number, item in enumerate(dataset, 1)}
        else:
            datasets = {"this dataset": cast(Dataset, dataset)}
        if ax is not None:
            with rc_context(style.RC_PARAMS):
                style.apply_style(ax)
                plot_datasets(datasets, ax, plot_options, allow_resize=False)
            return ax
        from matplotlib import pyplot

        figure_size = plot_options.size or (style.FIGURE_WIDTH_INCHES, style.FIGURE_HEIGHT_INCHES)
        with rc_context(style.RC_PARAMS):
            figure, ax = pyplot.subplots(figsize=figure_size, layout="constrained")
            try:
                plot_datasets(datasets, ax, plot_options, allow_resize=True)
            except BaseException:
                pyplot.close(figure)
                raise
        return ax


def _load_options(keywords: Options) -> ParsedOptions:
    """Parse the keywords of a call, and merge them with the config file that they name."""
    return apply_config_file(parse_options(keywords))


def _run_configuration(keywords: Options, theory_only: bool) -> Dataset:
    """Resolve the keywords of `simulate` or `solve_theory`, and return the result as a dataset."""
    with _use_python_reporting(keywords.get("quiet")):
        options = _load_options(keywords)
        configuration = resolve_configuration(options, theory_only=theory_only)
        stop_controller = StopController(options.get("time_limit"))
        _log_model_remarks(configuration)
        result = _compute_result(configuration, options, stop_controller)
        job.log_theory_warnings(result)
        failures = job.get_fatal_failures(result)
        if failures and (not configuration.sweep_axes or job.is_total_failure(result)):
            raise PsimError(failures[0])
        for failure in failures[:_MAX_LOGGED_FAILURES]:
            log.warning("%s. That point is NaN from there on", _convert_flags_to_keywords(failure))
        stored_theory.register_user_functions(
            result.metadata["rule_hash"], [models[0] for models in configuration.model_groups]
        )
        return convert_result_to_dataset(result)


def _log_model_remarks(configuration: Configuration) -> None:
    """Log the rules' remarks on the models, and the notes on how a data file was read."""
    remarks = {model.rule.traits.get_remark(model) for model, *_ in configuration.model_groups}
    data = configuration.models[0].data
    for message in (*(remarks - {None}), *(data.notes if data else ())):
        log.info("%s", message)


def _compute_result(
    configuration: Configuration, options: ParsedOptions, stop_controller: StopController
) -> Result:
    """Run in memory or to the option `output`. A complete result at `output` is read instead."""
    if "output" in options:
        output = destination.resolve_destination(
            configuration, options["output"], get_option(options, "force")
        )
        if output.is_complete:
            return storage.read_result(output.path)
        return job.run_to_file(output, options, stop_controller)[0]
    if "time_limit" in options:
        raise BadInput("time_limit needs an output, next to which the checkpoint is written")
    return job.JobExecutor(destination.ensure_seed(configuration), options, stop_controller).run()


@contextmanager
def _use_python_reporting(quiet: bool | None = None) -> Iterator[None]:
    """Adapt logging and error messages to a Python caller, for the duration of the block.

    In a terminal or a notebook, INFO messages go to stderr unless `quiet` is set or the caller has
    configured logging. The message of a PsimError is rewritten to name keywords instead of flags.
    """
    handler, previous_level = logging.StreamHandler(), log.level
    uses_handler = is_stderr_interactive() and not quiet and not log.hasHandlers()
    if uses_handler:
        log.addHandler(handler)
        log.setLevel(logging.INFO)
    try:
        yield
    except PsimError as error:
        error.args = (_convert_flags_to_keywords(str(error)),)
        raise
    finally:
        if uses_handler:
            log.removeHandler(handler)
            log.setLevel(previous_level)


def _convert_flags_to_keywords(message: str) -> str:
    """Rewrite the command-line flags in `message` as keywords: `--q0 1` becomes `q0=1`."""
    flag_pattern = r"(?<![\w-])--([a-z][\w-]*)(?: (-?[\w.+-]*\w))?"
    message = re.sub(flag_pattern, lambda match: _format_keyword(match[1], match[2]), message)
    return re.sub(r"(?<=\s)-o\b", "output", message).replace("the same command", "the same call")


def _format_keyword(flag_name: str, next_word: str | None) -> str:
    """Return the Python spelling of a flag and of the word that follows it in a message.

    `next_word` is either the flag's value, which is joined to the keyword by =, or ordinary text.
    """
    name = _KEYWORD_BY_FLAG.get(flag_name, flag_name.replace("-", "_"))
    if name in OPTIONS and OPTIONS[name].parse is parsing.parse_boolean:
        name = f"{name}=True"
    elif next_word and name not in _MAPPING_KEYWORDS:
        if re.fullmatch(r"[\d.e+-]+", next_word):
            return f"{name}={next_word}"
        if _is_valid_choice(name, next_word):
            return f'{name}="{next_word}"'
    return f"{name} {next_word}" if next_word else name


def _is_valid_choice(name: str, word: str) -> bool:
    """Return whether `word` is one of the built-in names that the option `name` accepts."""
    if name not in _CHOICE_OPTIONS:
        return (name, word) == ("ignore_columns", "none")
    try:
        if name == "rule":
            resolve_rule(word)
        elif name in ("teacher", "activation"):
            resolve_activation(word, name)
        else:
            OPTIONS[name].parse(word)
    except ValueError:
        return False
    return True


def _document_options(function: Callable[..., object], excluded: Collection[str] = ()) -> None:
    """List the options in the docstring and the signature of `function`, for help and completion.

    They replace its last parameter, `**options`. `excluded` names options and sections to omit.
    """
    options = select_options(excluded)
    lines = ["", "Keywords:"]
    for option in options:
        description = _KEYWORD_HELP.get(option.name) or _convert_flags_to_keywords(
            re.sub(r"\bX\b", option.name, option.help)
        )
        if option.default not in (None, False, math.inf):
            description += f" Default: {option.default!r}."
        entry = f"    {option.name}: {description}"
        lines += textwrap.wrap(entry, _DOCSTRING_WIDTH, subsequent_indent=" " * 8)
    function.__doc__ = str(function.__doc__) + textwrap.indent("\n".join(lines), " " * 4)

    signature = inspect.signature(function)
    *named_parameters, _ = signature.parameters.values()
    keywords = [
        inspect.Parameter(option.name, inspect.Parameter.KEYWORD_ONLY, default=None)
        for option in options
    ]
    vars(function)["__signature__"] = signature.replace(parameters=[*named_parameters, *keywords])


# Help for the options whose Python syntax differs from their command-line syntax.
_KEYWORD_HELP = {
    "sweep": "Values of the model's options or of a rule's parameters, as in "
    '{"lam": [0, 0.1]}. Several entries form a grid, whose points use the same random numbers.',
    "schedule": "Piecewise-constant values of a noise level, a rate, a decay or a rule's "
    'parameter, as (α, value) pairs: {"rate": [(0, 1), (20, 0.1)]}.',
    "lam_schedule": "A schedule for the label noise lam, as in [(0, 0.2), (20, 0.05)].",
    "data": 'A file, or arrays by name, as in {"x_train": x, "y_train": y}. It sets N.',
    "start": 'All initial overlaps, as in {"overlap_teacher": [[0.1]], "overlap_student": [[1]]}.',
    "set": 'Parameters of a user-defined rule, as in {"kappa": 0.4}.',
    "cluster": "The components of a Gaussian mixture, as in "
    '[{"centre": [1, 0]}, {"centre": [0, 1], "spread": 0.5}].',
}
_document_options(simulate)
_document_options(solve_theory, EXCLUDED_FROM_THEORY)
_document_options(tune, EXCLUDED_FROM_TUNE)
