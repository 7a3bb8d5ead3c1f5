"""The sections that time complete commands and API calls."""

import os
import sys
from functools import cache, partial

from timing import (
    OVERLAP_ENGINE,
    collect_minimum_times,
    measure_baseline,
    run_program,
    run_simulation,
    start_table,
    time_call,
    time_command,
    time_simulation,
)

import perceptron_sim

DEFAULT_COMMAND = "run --scenario output-noise --lam 0.1 -o default.h5 --force"
DEFAULT_UPDATE_COUNT = 10**7  # 100 students, α = 100 and N = 1000


def benchmark_large_alpha():
    """Time the overlap engine up to α = 10⁹, and print α·ε_g, which should converge."""
    title = "psim output-noise --inputs gaussian, on all cores"
    print_row = start_table(title, "α", "seconds", "α ε_g", "standard error")
    for alpha in (1e2, 1e4, 1e6, 1e9):
        command = f"output-noise --inputs gaussian --alpha-max {alpha} --seed 1 -o large.h5 --force"
        (seconds,) = collect_minimum_times(partial(time_command, command))
        last_point = perceptron_sim.load("large.h5").isel(alpha=-1)
        mean, standard_error = last_point.eps_g_mean.item(), last_point.eps_g_sem.item()
        print_row(f"{alpha:g}", seconds, alpha * mean, alpha * standard_error)


def benchmark_overheads():
    """Time start-up, checkpoints and sweeps, each against a reference."""
    print_row = start_table("Overheads", "case", "seconds", "reference", "seconds", "ratio")

    def print_comparison(name, timer, reference_name, reference_timer, repeat_count=5):
        seconds, reference_seconds = collect_minimum_times(
            timer, reference_timer, repeat_count=repeat_count
        )
        print_row(name, seconds, reference_name, reference_seconds, seconds / reference_seconds)

    time_default_command = partial(time_command, DEFAULT_COMMAND)
    print_comparison(
        "the complete default command",
        time_default_command,
        "C, 10⁷ updates",
        lambda: measure_baseline("c", students=100) * 1e-9 * DEFAULT_UPDATE_COUNT,
    )
    print_comparison(
        "`psim --help`",
        partial(time_command, "--help"),
        "`import numpy`",
        partial(time_call, run_program, sys.executable, "-c", "import numpy"),
        repeat_count=9,
    )
    time_long_run = partial(time_simulation, alpha_max=1000, output="long.h5", force=True)
    print_comparison(
        "a checkpoint every second",
        partial(time_long_run, checkpoint_every="1s"),
        "no checkpoints",
        time_long_run,
        repeat_count=3,
    )
    for engine, options in (("weights", {}), ("overlaps", OVERLAP_ENGINE)):
        time_short_run = partial(time_simulation, **options, n=100, alpha_max=20)
        print_comparison(
            f"1,000 sweep points of 10 students, N = 100, α = 20, {engine}",
            partial(time_short_run, students=10, sweep={"lam": "0:0.2:1000"}),
            "10,000 students without a sweep",
            partial(time_short_run, students=10_000),
        )


@cache
def write_sweep(point_count):
    """Write the result of a sweep with `point_count` points, and return its path."""
    path, sweep = f"{point_count}.h5", {"lam": f"0:0.4:{point_count}"}
    run_simulation(**OVERLAP_ENGINE, n=20, alpha_max=10, sweep=sweep, output=path)
    return path


@cache
def write_shards(shard_count):
    """Write `shard_count` shards of 10 students each, and return their directory."""
    directory = f"shards-{shard_count}"
    os.mkdir(directory)
    for index in range(shard_count):
        run_simulation(
            **OVERLAP_ENGINE,
            n=100,
            students=10 * shard_count,
            shard=f"{index}/{shard_count}",
            output=f"{directory}/{index}.h5",
        )
    return directory


def time_theory(rule, alpha_max):
    """Return the seconds that `solve_theory` takes for `rule` under output noise."""
    options = {"scenario": "output-noise", "rule": rule, "alpha_max": alpha_max}
    return time_call(perceptron_sim.solve_theory, **options)


def benchmark_scaling():
    """Time each command at two problem sizes that differ by a factor of 10."""
    columns = "case", "size", "at that size", "at 10 × that size", "ratio"
    print_row = start_table("Scaling with the problem size: seconds", *columns)

    def print_scaling(name, timer, size=100, repeat_count=2):
        small_seconds, large_seconds = collect_minimum_times(
            partial(timer, size), partial(timer, 10 * size), repeat_count=repeat_count
        )
        print_row(name, f"{size:,}", small_seconds, large_seconds, large_seconds / small_seconds)

    command = "output-noise -o scaled.h5 --force"
    print_scaling("`psim run`: students", lambda size: time_command(f"{command} --students {size}"))
    print_scaling("`psim run`: α", lambda size: time_command(f"{command} --alpha-max {size}"))
    print_scaling(
        "`psim run` with theory: sweep points",
        lambda size: time_command(f"{command} --inputs gaussian --n 100 --sweep lam=0:0.4:{size}"),
    )
    for rule in ("optimal", "adaptive"):
        timer = partial(time_theory, rule)
        print_scaling(f"`solve_theory`, {rule}: α", timer, size=10**4, repeat_count=3)
    print_scaling(
        "`psim merge`: shards",
        lambda size: time_command(f"merge {write_shards(size)} -o merged.h5 --force"),
    )
    print_scaling(
        "`psim plot`: sweep points", lambda size: time_command(f"plot {write_sweep(size)} -o a.png")
    )
    print_scaling(
        "`psim export`: sweep points",
        lambda size: time_command(f"export {write_sweep(size)} -o a.csv"),
    )
    print_scaling("`psim fit`: sweep points", lambda size: time_command(f"fit {write_sweep(size)}"))
    print_scaling(
        "`load`: sweep points", lambda size: time_call(perceptron_sim.load, write_sweep(size))
    )
