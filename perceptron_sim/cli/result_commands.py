"""The commands that read results: show, compare, fit, plot, export and reproduce."""

import logging
import sys
from collections.abc import Callable
from pathlib import Path
from typing import TypedDict, TypeVar, cast

import click

from .. import parsing
from ..config.option_parsing import parse_options
from ..config.options import format_flag
from .flags import EXPANDED_PATH, json_option

log = logging.getLogger(__name__)

CommandFunction = TypeVar("CommandFunction", bound=Callable[..., None])

_file_argument = click.argument("file", type=EXPANDED_PATH)
_files_argument = click.argument(
    "files", metavar="FILE...", nargs=-1, required=True, type=EXPANDED_PATH
)
_where_option = click.option(
    "--where",
    multiple=True,
    metavar="NAME=A,B",
    help="Select only these values of a swept option, or of student, unit, task or condition. "
    "Repeatable.",
)
_align_option = click.option(
    "--align",
    is_flag=True,
    help="Permute each student's hidden units, and flip their signs, to match the teacher's.",
)


class _FitKeywords(TypedDict, total=False):
    """The keywords of `fit_dataset` that flags set. It parses numbers that are given as strings."""

    y: str
    stat: str
    against: str
    at: float
    start: float
    end: float
    law: str


def _add_quantity_options(command: CommandFunction) -> CommandFunction:
    """Add the flags, shared by `fit` and `plot`, that select the dependent and independent data."""
    for add_option in (
        click.option(
            "--at",
            metavar="ALPHA",
            help="The α at which values are taken, if --against is a swept option.  "
            "[default: the last]",
        ),
        click.option(
            "--against",
            metavar="NAME",
            help="The independent variable: alpha, a swept option or an observable.",
        ),
        click.option(
            "--stat",
            metavar="NAME",
            help="The statistic over students: mean, median, var, or bias (mean minus theory).  "
            "[default: mean]",
        ),
        click.option(
            "-y",
            "--observable",
            "y",
            multiple=True,
            callback=lambda _context, _option, names: ",".join(names) or None,
            metavar="NAME",
            help="The dependent variable. A plot accepts several.  [default: eps_g]",
        ),
        click.option(
            "--law",
            metavar="NAME",
            help="The function to fit: power, log or exp.  [default: power]",
        ),
        _where_option,
    ):
        command = add_option(command)
    return command


@click.command()
@_file_argument
@json_option
def show(file: Path, as_json: bool) -> None:
    """Print a result's parameters, provenance and errors.

    For an unfinished run, print its progress.
    """
    from ..execution import checkpoint
    from ..results import storage
    from .formatting import overview
    from .formatting.text import format_json

    if file.suffix == ".checkpoint":
        checkpoint_paths = [file]
    else:
        checkpoint_paths = [] if file.exists() else checkpoint.find_checkpoints(file)
    if checkpoint_paths:
        report = overview.read_checkpoint_report(checkpoint_paths[0])
        click.echo(format_json(report) if as_json else overview.format_checkpoint_report(report))
        return
    result = storage.read_result(file, student_curves=False)
    if as_json:
        click.echo(format_json(overview.build_result_report(result)))
    else:
        click.echo(overview.format_overview(result))


@click.command()
@_file_argument
@click.option(
    "--tolerance",
    metavar="X",
    help="Relative deviation allowed for finite-size effects.  "
    "[default: estimated from the spread over students]",
)
@json_option
def compare(file: Path, tolerance: str | None, as_json: bool) -> None:
    """Test the simulated error ε_g against the theory.

    The exit code is 1 if sampling error and finite-size effects cannot explain the difference.
    """
    from ..analysis.comparison import compare_with_theory
    from ..results.dataset import load_dataset
    from .formatting.reports import format_comparison, split_report_by_point
    from .formatting.text import format_json

    entries = split_report_by_point(compare_with_theory(load_dataset(file, False), tolerance, file))
    passed = all(entry["passed"] for entry in entries)
    report = {"passed": passed, "points": entries}
    click.echo(format_json(report) if as_json else format_comparison(entries))
    if not passed:
        raise SystemExit(1)


@click.command()
@_files_argument
@_add_quantity_options
@click.option(
    "--from",
    "start",
    metavar="X",
    help="Lower end of the fit window.  [default: a tenth of --to for α]",
)
@click.option("--to", "end", metavar="X", help="Upper end of the fit window.  [default: the last]")
@json_option
def fit(
    files: tuple[Path, ...], where: tuple[str, ...], as_json: bool, **raw_options: str | None
) -> None:
    """Fit a power law, a logarithm or an exponential.

    The output says whether that function describes the data. The errors of its coefficients are
    bootstrapped over students.
    """
    from ..analysis.fitting import fit_dataset
    from ..results.dataset import load_dataset
    from .formatting.reports import build_fit_report, format_fit_report
    from .formatting.text import format_json

    selection = dict(parsing.parse_value(parsing.parse_assignments, where, "--where"))
    keywords = cast(
        _FitKeywords, {name: value for name, value in raw_options.items() if value is not None}
    )
    reports = {}
    for file in files:
        dataset = load_dataset(file, [keywords.get("y", "eps_g"), keywords.get("against", "")])
        fits = fit_dataset(dataset, **keywords, where=selection, dataset_name=file)
        reports[str(file)] = build_fit_report(fits)
    if len(files) == 1:
        (report,) = reports.values()
        click.echo(format_json(report) if as_json else format_fit_report(report))
    elif as_json:
        click.echo(format_json([{"file": name} | report for name, report in reports.items()]))
    else:
        texts = [f"{name}: {format_fit_report(report)}" for name, report in reports.items()]
        click.echo("\n\n".join(texts))


@click.command()
@_files_argument
@click.option(
    "-o",
    "--output",
    required=True,
    type=EXPANDED_PATH,
    metavar="FILE",
    help="The figure to write: PNG, PDF or SVG.",
)
@_add_quantity_options
@click.option(
    "--kind",
    metavar="TYPE",
    help="curves (against α), sweep (against an option), map (a heat map) or histogram (over "
    "students).",
)
@click.option("--fit", is_flag=True, help="Also draw the function that psim fit finds.")
@_align_option
@click.option("--no-theory", is_flag=True, help="Omit the theory and the asymptote.")
@click.option(
    "--xscale", metavar="TYPE", help="Scale of the x axis: linear or log.  [default: automatic]"
)
@click.option(
    "--yscale", metavar="TYPE", help="Scale of the y axis, or of a heat map: linear or log."
)
@click.option("--xlim", metavar="A,B", help="Limits of the x axis.")
@click.option("--ylim", metavar="A,B", help="Limits of the y axis.")
@click.option("--size", metavar="W,H", help="Figure size in inches.  [default: 5.2,3.9]")
@click.option(
    "--label",
    multiple=True,
    metavar="TEXT",
    help="A curve's legend label; repeat it for each curve. $…$ is TeX.",
)
@click.option("--title", help="The figure's title.")
@click.option(
    "--rule",
    multiple=True,
    metavar="FILE.py:F",
    help="The run's user-defined rule, to solve the theory between the stored values.",
)
@click.option("--teacher", metavar="FILE.py:F", help="The run's user-defined teacher; see --rule.")
@click.option(
    "--activation", metavar="FILE.py:F", help="The run's user-defined activation; see --rule."
)
def plot(files: tuple[Path, ...], output: Path, **raw_options: object) -> None:
    """Plot results with error bars, theory and asymptote."""
    from ..plots import style
    from ..plots.options import parse_plot_options
    from ..plots.plotting import plot_datasets
    from ..results.dataset import load_dataset

    options = parse_plot_options(raw_options)
    style.check_figure_path(output)
    # Curves of individual students are large, so only those that the plot needs are loaded.
    student_curves: bool | list[str] = options.align
    if not options.align:
        uses_students = (
            options.fit
            or options.kind == "histogram"
            or options.stat in ("var", "median")
            or "student" in options.where
        )
        student_curves = [*options.y.split(","), options.against or ""] if uses_students else []
    datasets = {str(file): load_dataset(file, student_curves) for file in files}
    figure_size = options.size or (style.FIGURE_WIDTH_INCHES, style.FIGURE_HEIGHT_INCHES)
    with style.create_figure(output, size=figure_size) as figure:
        plot_datasets(datasets, figure.subplots(), options, allow_resize=True)
    log.info("wrote %s", output)


@click.command()
@_files_argument
@click.option(
    "-o",
    "--output",
    required=True,
    type=EXPANDED_PATH,
    metavar="TABLE.csv",
    help="The CSV file to write, or - for standard output.",
)
@click.option("--per-student", is_flag=True, help="Write a row for each student, instead of means.")
@click.option(
    "--force", is_flag=True, help="Overwrite a file that was edited, or that psim did not export."
)
@_where_option
@_align_option
def export(
    files: tuple[Path, ...],
    output: Path,
    per_student: bool,
    force: bool,
    where: tuple[str, ...],
    align: bool,
) -> None:
    """Write a CSV table, with a row per sweep point and α."""
    from ..analysis.csv_export import export_csv, write_csv
    from ..analysis.selection import filter_dataset, normalize_dataset
    from ..results.dataset import load_dataset

    selection = dict(parsing.parse_value(parsing.parse_assignments, where, "--where"))
    per_student |= "student" in selection
    datasets = {file: load_dataset(file, per_student or align) for file in files}
    if align:
        from ..analysis.alignment import align_units

        for file, dataset in datasets.items():
            datasets[file] = align_units(dataset, dataset_name=file)
    if selection:
        for file, dataset in datasets.items():
            datasets[file] = normalize_dataset(filter_dataset(dataset, selection))
    if str(output) == "-":
        write_csv(datasets, sys.stdout, per_student)
        sys.stdout.flush()
    else:
        export_csv(datasets, output, per_student, force)
        log.info("wrote %s", output)


@click.command()
@click.argument("figures", metavar="[FIGURE]...", nargs=-1)
@click.option(
    "-o",
    "--output",
    "output_directory",
    required=True,
    type=EXPANDED_PATH,
    metavar="DIR",
    help="The directory for the figures and their results.",
)
@click.option(
    "--force", is_flag=True, help="Overwrite results of other configurations in that directory."
)
@click.option(
    "--threads",
    metavar="COUNT",
    help="Number of threads. By default, one for each CPU that this process may use.",
)
def reproduce(figures: tuple[str, ...], output_directory: Path, **raw_options: object) -> None:
    """Reproduce the papers' figures, and check their claims.

    FIGURE is noise, adaptive, clustered or residual (from the papers), or critical, finite-size,
    plateau, multiclass or escape (added by psim). By default all are produced.
    """
    from ..execution.cancellation import StopController
    from ..papers.claims import check_claims
    from ..papers.reproduce import reproduce_figures
    from .formatting.reports import format_claims

    options = parse_options(raw_options, format_flag)
    stop_controller = StopController().install_signal_handlers()
    claims = check_claims(reproduce_figures(figures, output_directory, options, stop_controller))
    click.echo(format_claims(claims))
    if not all(claim.holds for claim in claims):
        raise SystemExit(1)


COMMANDS = [show, compare, fit, plot, export, reproduce]
