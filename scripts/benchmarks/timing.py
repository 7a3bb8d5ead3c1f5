"""Functions that time psim and the baseline programs, and print Markdown tables.

A `time_*` function returns seconds. A `measure_*` function returns nanoseconds per update.
"""

import os
import subprocess
import sys
import time
from functools import cache, partial
from pathlib import Path

import perceptron_sim

BASELINE_DIRECTORY = Path(__file__).absolute().parents[1] / "baselines"
# Gaussian inputs select the overlap engine, unless the option `engine` is set.
OVERLAP_ENGINE = {"inputs": "gaussian"}
GAUSSIAN_WEIGHTS = {"inputs": "gaussian", "engine": "weights"}
TARGET_CPU = os.environ.get("NUMBA_CPU_NAME", "native")  # set by the section `avx2`
C_FLAGS = (
    "-O3",
    f"-march={TARGET_CPU}",
    "-ffast-math",
    "-funroll-loops",
    "-fvariable-expansion-in-unroller",
    "--param",
    "max-variable-expansions-in-unroller=3",
)


def run_program(*command, **subprocess_options):
    """Run `command` and return its standard output. Raise CalledProcessError if it fails."""
    arguments = [str(argument) for argument in command]
    return subprocess.run(
        arguments, check=True, capture_output=True, text=True, **subprocess_options
    ).stdout


def run_on_single_core(*command):
    """Run `command` pinned to one CPU core, and return its standard output."""
    set_affinity = partial(os.sched_setaffinity, 0, [min(os.sched_getaffinity(0))])
    return run_program(*command, preexec_fn=set_affinity)


@cache
def compile_c_baseline(name):
    """Compile baselines/`name`.c into the working directory, and return the executable's path."""
    run_program("gcc", *C_FLAGS, BASELINE_DIRECTORY / f"{name}.c", "-lm", "-o", name)
    return f"./{name}"


def parse_update_time(baseline_output, update_count):
    """Return nanoseconds per update from a baseline's output, whose first field is in seconds."""
    return 1e9 * float(baseline_output.split()[0]) / update_count


def measure_baseline(program, inputs="binary", n=1000, students=20, alpha=100):
    """Return the nanoseconds per update of a baseline on one core.

    `program` is "c", "numpy" or "jax" for the default job, or "committee" for the C program of
    4 + 4 erf units, which ignores `inputs`.
    """
    if program == "c":
        command = [compile_c_baseline("direct"), inputs]
    elif program == "committee":
        command = [compile_c_baseline("committee")]
    else:
        command = [sys.executable, BASELINE_DIRECTORY / "arrays.py", program, inputs]
    output = run_on_single_core(*command, n, students, alpha)
    return parse_update_time(output, students * round(alpha * n))


def run_simulation(**options):
    """Simulate the default job with `options` overriding it: on one thread, without the theory."""
    defaults = {
        "scenario": "output-noise",
        "seed": 1,
        "threads": 1,
        "no_theory": True,
        "quiet": True,
    }
    if "scenario" not in options and "lam" not in options.get("sweep", ()):
        defaults["lam"] = 0.1
    return perceptron_sim.simulate(**defaults | options)


def measure_psim(**options):
    """Return the nanoseconds per update of `run_simulation(**options)`."""
    start_time = time.perf_counter()
    result = run_simulation(**options)
    elapsed_seconds = time.perf_counter() - start_time
    update_count = result.attrs["students"] * int(result.examples[..., -1].sum())
    return 1e9 * elapsed_seconds / update_count


def time_call(function, *arguments, **options):
    """Return the wall-clock seconds of `function(*arguments, **options)`."""
    start_time = time.perf_counter()
    function(*arguments, **options)
    return time.perf_counter() - start_time


def time_simulation(**options):
    """Return the wall-clock seconds of `run_simulation(**options)`."""
    return time_call(run_simulation, **options)


def time_command(command_line, **subprocess_options):
    """Return the wall-clock seconds of a psim process with the arguments in `command_line`."""
    executable = Path(sys.executable).with_name("psim")
    return time_call(run_program, executable, *command_line.split(), **subprocess_options)


def collect_minimum_times(*timers, repeat_count=3):
    """Call the functions `timers` alternately `repeat_count` times, and return each one's minimum.

    With a `repeat_count` of at least 2, the minimum excludes the time of compilation.
    """
    repetitions = [[timer() for timer in timers] for _ in range(repeat_count)]
    return [min(times) for times in zip(*repetitions, strict=True)]


def start_table(title, *columns):
    """Print the title and header of a Markdown table, and return a function that prints a row."""
    print(f"\n### {title}\n\n| {' | '.join(columns)} |\n|{'---|' * len(columns)}")
    return _print_row


def _print_row(*cells):
    print("|", " | ".join(map(_format_cell, cells)), "|", flush=True)


def _format_cell(cell):
    """Format a float with at least three significant digits, and any other value with `str`."""
    if not isinstance(cell, float):
        return str(cell)
    return f"{cell:,.0f}" if cell >= 100 else f"{cell:#.3g}".rstrip(".")
