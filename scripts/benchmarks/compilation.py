"""The sections that time compilation, start-up, and generic against specialised code.

Commands are timed in CPU seconds on one core. Each starts from a copy of one cache, in which the
engines have run with other models.
"""

import itertools
import os
import resource
import shutil
import sys
import tempfile
import time
from functools import cache, partial
from pathlib import Path

from timing import (
    GAUSSIAN_WEIGHTS,
    OVERLAP_ENGINE,
    collect_minimum_times,
    measure_psim,
    run_on_single_core,
    run_program,
    start_table,
)

import perceptron_sim

REPOSITORY = Path(__file__).absolute().parents[2]
RELEASE_COMMIT = "1106506"
DEFAULT_COMMAND = "run --scenario output-noise --lam 0.1"
USER_CODE = """import math

def rule(x):
    return math.exp(-{0} * x * x) if x < 0.5 else 0.0

def activation(y):
    return math.tanh({0} * y)
"""
EDITED_COMMANDS = {
    "a rule": "output-noise --rule user.py:rule",
    "a teacher": "regression --teacher user.py:activation --activation erf",
    "an activation": "committee --activation user.py:activation",
}
EARLIER_COMMANDS = (
    *EDITED_COMMANDS.values(),
    "output-noise",
    "output-noise --inputs gaussian",
    "committee",
    "committee --engine weights",
    "multiclass --clusters 4",
)
NEW_COMBINATIONS = (
    "output-noise --rule adatron",
    "output-noise --rule adaptive --inputs gaussian",
    "clustered --rule perceptron --bias-rate 1",
    "weight-noise --drift 0.1 --inputs gaussian",
    "committee --decay 0.01",
    "committee --activation relu --teacher relu --head-rate 1",
    "output-noise --rule hebb --momentum 0.5 --batch 4",
)
NEW_SIZES = (
    "committee --units 3",
    "committee --units 5 --teacher-units 4",
    "multiclass --clusters 5",
    "committee --sweep units=4,5,6,7,8,9 --no-theory",
)
_edit_counter = itertools.count(1)


def time_command_cpu(command_line, cache_directory, source_directory=REPOSITORY):
    """Return the CPU seconds of `psim COMMAND_LINE` on one core, as a user would run it."""
    variables = f"PSIM_CACHE_DIR={cache_directory}", f"PYTHONPATH={source_directory}"
    before = resource.getrusage(resource.RUSAGE_CHILDREN)
    run_on_single_core(
        *("env", "-u", "PSIM_SPECIALIZE", "-u", "PYTHONDONTWRITEBYTECODE", *variables),
        *(sys.executable, "-m", "perceptron_sim", *command_line.split()),
        *("--seed", 1, "--force", "-o", "compilation.h5"),
    )
    after = resource.getrusage(resource.RUSAGE_CHILDREN)
    return after.ru_utime + after.ru_stime - before.ru_utime - before.ru_stime


def edit_user_code():
    """Write user.py with a constant that it has not had before."""
    Path("user.py").write_text(USER_CODE.format(1 + next(_edit_counter) / 1000))


@cache
def fill_earlier_cache():
    """Run EARLIER_COMMANDS with an empty cache, and return its directory."""
    edit_user_code()
    for command_line in EARLIER_COMMANDS:
        time_command_cpu(f"{command_line} --alpha-max 1", "earlier-cache")
    return "earlier-cache"


def time_first_and_second_run(command_line):
    """Return the CPU seconds of a short command that is new to the cache, and of its repetition."""
    directory = tempfile.mkdtemp(dir=".")
    shutil.copytree(fill_earlier_cache(), directory, dirs_exist_ok=True)
    edit_user_code()
    return [time_command_cpu(f"{command_line} --alpha-max 1", directory) for _ in range(2)]


def benchmark_compilation():
    """Time commands whose model is new, each against the same command fully cached."""
    columns = "change", "command, with --alpha-max 1", "first run", "cached", "ratio"
    print_row = start_table("A changed model: CPU seconds", *columns)
    for change, command_line in (
        *((f"an edit to {name}", line) for name, line in EDITED_COMMANDS.items()),
        *(("other options", line) for line in NEW_COMBINATIONS),
        *(("other sizes", line) for line in NEW_SIZES),
    ):
        repetitions = [time_first_and_second_run(command_line) for _ in range(3)]
        first_seconds, cached_seconds = map(min, zip(*repetitions, strict=True))
        ratio = first_seconds / cached_seconds
        print_row(change, f"`{command_line}`", first_seconds, cached_seconds, ratio)
    _benchmark_redefinition()


def _benchmark_redefinition():
    """Time a redefined rule in this process, against numba's compilation of a trivial loop."""
    import numba

    def time_rule():
        namespace = {"__name__": "user"}
        exec(USER_CODE.format(1 + time.time() % 1), namespace)
        start_time = time.process_time()
        options = {"scenario": "output-noise", "alpha_max": 1, "threads": 1, "quiet": True}
        perceptron_sim.simulate(**options, rule=namespace["rule"])
        return time.process_time() - start_time

    def time_loop():
        def sum_squares(count):
            total = 0.0
            for k in range(count):
                total += k * k
            return total

        start_time = time.process_time()
        numba.njit(sum_squares)(10)
        return time.process_time() - start_time

    os.environ["PSIM_SPECIALIZE"] = "auto"
    rule_seconds, loop_seconds = collect_minimum_times(time_rule, time_loop, repeat_count=5)
    os.environ["PSIM_SPECIALIZE"] = "always"
    columns = "a redefined rule's curve", "numba's trivial loop", "ratio"
    print_row = start_table("Within one Python process: CPU seconds", *columns)
    print_row(rule_seconds, loop_seconds, rule_seconds / loop_seconds)


def benchmark_start_up():
    """Time the first run and a warm start, against those of the last release."""
    release = Path("release").absolute()
    run_program("git", "clone", "--quiet", "--shared", "--no-checkout", REPOSITORY, release)
    run_program("git", "-C", release, "checkout", "--quiet", RELEASE_COMMIT)
    print_row = start_table("Start-up: CPU seconds", "case", "now", "last release", "ratio")

    def time_cold_run(source_directory):
        return time_command_cpu(DEFAULT_COMMAND, tempfile.mkdtemp(dir="."), source_directory)

    def time_warm_run(source_directory):
        return time_command_cpu(f"{DEFAULT_COMMAND} --students 1", "warm-cache", source_directory)

    for name, timer, repeat_count in (
        ("the default command with an empty cache", time_cold_run, 3),
        ("the default command with one student, cached", time_warm_run, 15),
    ):
        seconds, release_seconds = collect_minimum_times(
            partial(timer, REPOSITORY), partial(timer, release), repeat_count=repeat_count
        )
        print_row(name, seconds, release_seconds, seconds / release_seconds)


def benchmark_generic_code():
    """Time each engine's generic code against its specialised code."""
    columns = "job", "generic", "specialised", "ratio"
    print_row = start_table("Generic and specialised code: ns per update", *columns)

    def measure_with_policy(policy, options):
        os.environ["PSIM_SPECIALIZE"] = policy
        return measure_psim(**options, points=5)

    for name, options in (
        ("the default job", {"alpha_max": 30}),
        ("the same with Gaussian weights", GAUSSIAN_WEIGHTS | {"alpha_max": 3}),
        ("the same on the overlap engine", OVERLAP_ENGINE),
        ("2 + 2 erf units on the overlap engine", {"scenario": "committee", "alpha_max": 30}),
    ):
        generic, specialized = collect_minimum_times(
            *(partial(measure_with_policy, policy, options) for policy in ("never", "always"))
        )
        print_row(name, generic, specialized, generic / specialized)
