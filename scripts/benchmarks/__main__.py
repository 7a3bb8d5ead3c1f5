"""Print the Markdown tables from which docs/performance.md takes its figures.

The arguments are names of sections, or `all` for every section that needs no GPU. Programs that
are compared run alternately within one process, and the minimum of several times is reported.
psim is timed through its Python API or its command line, including their overheads.
"""

import os
import sys
import tempfile

import commands
import compilation
import errors_and_theory
import estimators
import gpu
import stability
import steps
import tables
import theories
import updates

import perceptron_sim
from perceptron_sim.jit.machine import get_target_cpu

CPU_SECTIONS = {
    "default-job": updates.benchmark_default_job,
    "avx2": updates.benchmark_avx2,
    "dimensions": updates.benchmark_dimensions,
    "large-alpha": commands.benchmark_large_alpha,
    "models": updates.benchmark_models,
    "single-unit": updates.benchmark_single_unit,
    "user-code": updates.benchmark_user_code,
    "committees": updates.benchmark_committees,
    "inputs": updates.benchmark_inputs,
    "result-shapes": updates.benchmark_result_shapes,
    "heads": steps.benchmark_heads,
    "batches": steps.benchmark_batches,
    "first-passage": steps.benchmark_first_passage,
    "errors": errors_and_theory.benchmark_errors,
    "theory": errors_and_theory.benchmark_theory,
    "stability": stability.benchmark_stability,
    "overheads": commands.benchmark_overheads,
    "compilation": compilation.benchmark_compilation,
    "start-up": compilation.benchmark_start_up,
    "generic": compilation.benchmark_generic_code,
    "scaling": commands.benchmark_scaling,
    "tables": tables.benchmark_table_loading,
    "theories": theories.benchmark_theories,
    "estimators": estimators.benchmark_estimators,
}
SECTIONS = CPU_SECTIONS | {"gpu": gpu.benchmark_gpu}
DEFAULT_SECTION = "default-job"


def select_sections(arguments):
    """Return the section names that `arguments` select. Exit if a name is unknown."""
    if arguments == ["all"]:
        return list(CPU_SECTIONS)
    for name in arguments:
        if name not in SECTIONS:
            sys.exit(f"unknown section {name!r}; expected `all` alone, or {', '.join(SECTIONS)}")
    return arguments or [DEFAULT_SECTION]


def main():
    section_names = select_sections(sys.argv[1:])
    # A long job reaches specialised code, so the benchmark's short jobs use it from the start.
    os.environ["PSIM_SPECIALIZE"] = "always"
    cpu_name, _ = get_target_cpu()
    print(f"{cpu_name}, {len(os.sched_getaffinity(0))} cores, psim {perceptron_sim.__version__}")
    with tempfile.TemporaryDirectory() as scratch_directory:
        os.chdir(scratch_directory)
        for name in section_names:
            SECTIONS[name]()


if __name__ == "__main__":
    main()
