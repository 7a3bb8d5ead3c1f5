"""The commands that compute: run, one for each scenario, theory, tune and critical-estimate."""

import logging
from functools import partial
from pathlib import Path

import click

from .. import MAJOR_VERSION, parsing
from ..config.options import EXCLUDED_FROM_THEORY, EXCLUDED_FROM_TUNE, get_number_parser, get_option
from ..config.scenarios import SCENARIOS
from .flags import (
    EXPANDED_PATH,
    SectionedCommand,
    build_click_options,
    json_option,
    parse_command_options,
    raise_on_failures,
)

log = logging.getLogger(__name__)

# In the help of a simulation, these follow five options of the model.
_MAIN_SIMULATION_OPTIONS = ("alpha_max", "students", "sweep", "seed", "output")


def _execute_run_command(
    command_scenario: str | None, theory_only: bool, /, **raw_options: object
) -> None:
    """Compute a result, write it to a file and print its summary.

    A complete result of the same configuration at the output path is printed instead.

    Args:
        command_scenario: the scenario that the command is named after, if any.
        theory_only: whether the command is `psim theory`.
        raw_options: the unparsed flags.
    """
    from ..config.resolution import resolve_configuration
    from ..execution.cancellation import StopController

    options = parse_command_options(raw_options, command_scenario)
    configuration = resolve_configuration(options, theory_only=theory_only)
    stop_controller = StopController(options.get("time_limit")).install_signal_handlers()

    # These imports are slow, so they follow the validation of the options.
    from ..execution import destination
    from ..execution.job import get_fatal_failures, log_theory_warnings, run_to_file
    from ..results import storage
    from .formatting.configuration import format_configuration
    from .formatting.summary import format_summary

    output = destination.resolve_destination(
        configuration, options.get("output"), get_option(options, "force")
    )
    log.info("%s", format_configuration(output.configuration))
    if output.is_complete:
        result = storage.read_result(output.path, student_curves=False)
        status_message = f"{output.path} already holds this result"
        if result.major_version < MAJOR_VERSION:
            status_message += f", from psim {result.metadata['psim_version']}"
        status_message += "; --force computes it again"
    else:
        result, path = run_to_file(output, options, stop_controller)
        status_message = f"wrote {path} ({result.metadata['duration']:.3g} s)"
    if not get_option(options, "quiet"):
        click.echo(format_summary(result))
    log.info("%s", status_message)
    log_theory_warnings(result)
    raise_on_failures(get_fatal_failures(result))


@click.command(
    cls=SectionedCommand,
    params=build_click_options([*EXCLUDED_FROM_TUNE, "output"]),
    main_options=("scenario", "over", "at", "stages", "output", "as_json"),
)
@click.option(
    "--over",
    required=True,
    multiple=True,
    metavar="NAME=LOW:HIGH[:log]",
    help="A numeric model option or a rule's parameter, and its search range. Repeatable.",
)
@click.option("--at", required=True, metavar="ALPHA", help="The α at which ε_g is minimised.")
@click.option(
    "--stages",
    default="1",
    metavar="S",
    help="Optimise each parameter as a schedule of S stages of equal length.",
)
@click.option(
    "-o",
    "--output",
    type=EXPANDED_PATH,
    metavar="FILE.toml",
    help="Write the best model as a config file.",
)
@json_option
def tune(
    over: tuple[str, ...],
    at: str,
    stages: str,
    output: Path | None,
    as_json: bool,
    **raw_options: object,
) -> None:
    """Optimise hyperparameters or their schedules.

    The objective is the generalisation error ε_g, or eps_averaged with --average. It comes from the
    theory, or from seeded simulations if there is no theory or with --no-theory.

    Example: psim tune --scenario regression --over rate=0.01:2:log --at 20
    """
    options = parse_command_options(raw_options)
    ranges = dict(parsing.parse_value(parsing.parse_assignments, over, "--over"))

    from ..analysis import tuning
    from .formatting.reports import format_tuning_result
    from .formatting.text import format_json

    if output:
        tuning.check_config_path(output, get_option(options, "force"))
    optimum = tuning.tune_parameters(options, ranges, at, stages)
    click.echo(format_json(optimum.build_report()) if as_json else format_tuning_result(optimum))
    if output:
        tuning.write_config(optimum, output)
        log.info("wrote %s", output)


@click.command("critical-estimate", context_settings={"ignore_unknown_options": True})
@click.argument("raw_lams", metavar="LAM...", nargs=-1, required=True)
def critical_estimate(raw_lams: tuple[str, ...]) -> None:
    """Print the critical estimate Λ_c of the label noise λ.

    The optimal rule must assume a noise level. Λ_c(λ) is the smallest assumed level for which the
    generalisation error still decays as 1/α. Each LAM gives one line, with λ and Λ_c.
    """
    lams = [parsing.parse_value(get_number_parser("lam"), text, "LAM") for text in raw_lams]

    from ..theory import critical_noise

    for lam in lams:
        click.echo(f"{lam:.12g} {critical_noise.compute_critical_estimate(lam):.9g}")


COMMANDS = [
    SectionedCommand(
        "run",
        callback=partial(_execute_run_command, None, False),
        params=build_click_options(),
        help="Simulate a scenario, and store its curves and theory.\n\n"
        "Independent students learn from a stream of examples. Their generalisation error ε_g is "
        "recorded against α, the number of examples per input dimension N, together with the "
        "theory for N → ∞. psim SCENARIO --help describes a scenario and shows its defaults.\n\n"
        "Example: psim run --scenario output-noise --lam 0.1",
        main_options=("scenario", "rule", "rate", "lam", "n", *_MAIN_SIMULATION_OPTIONS),
    ),
    *(
        SectionedCommand(
            name,
            callback=partial(_execute_run_command, name, False),
            params=build_click_options(["scenario"], name),
            help=f"{scenario.summary}\n\n{scenario.description}\n\n"
            f"This is the same as psim run --scenario {name}.",
            main_options=(*scenario.main_options, *_MAIN_SIMULATION_OPTIONS),
        )
        for name, scenario in SCENARIOS.items()
    ),
    SectionedCommand(
        "theory",
        callback=partial(_execute_run_command, None, True),
        params=build_click_options(EXCLUDED_FROM_THEORY),
        help="Solve the N → ∞ theory, without a simulation.\n\n"
        "This integrates the differential equations of the order parameters, and stores the "
        "generalisation error ε_g against α, the number of examples per input dimension N. The "
        "asymptotic form for large α is printed if it is known.\n\n"
        "Example: psim theory --scenario committee --alpha-max 500",
        main_options=(
            "scenario",
            "rule",
            "rate",
            "lam",
            "sigma",
            "units",
            "alpha_max",
            "points",
            "sweep",
            "output",
        ),
    ),
    tune,
    critical_estimate,
]
