"""The peak memory usage of simulations and of `psim merge`."""

import subprocess
import sys
from pathlib import Path

import pytest
from helpers import PSIM_COMMAND, full, simulate, start_command, wait_for_exit

pytestmark = pytest.mark.skipif(sys.platform != "linux", reason="assumes Linux's unit of ru_maxrss")

# A child's peak RSS starts at that of its parent, so psim is started from this small process.
PRINT_PEAK_RSS_SCRIPT = """
import resource, subprocess, sys
subprocess.run(sys.argv[1:], check=True, stdout=2)
print(resource.getrusage(resource.RUSAGE_CHILDREN).ru_maxrss)
"""


@pytest.fixture(autouse=True)
def specialized_code(monkeypatch):
    """A kernel that is specialised during a measurement would add the compiler's memory."""
    monkeypatch.setenv("PSIM_SPECIALIZE", "always")


def measure_peak_megabytes(command_line):
    """Run `psim COMMAND_LINE -o a.h5`, and return its peak resident set size in MB."""
    if not command_line.startswith("merge"):
        # Fill the kernel cache first, so that the measurement excludes the compiler.
        wait_for_exit(start_command(f"{command_line} --students 1 -o warm-up.h5 --force"))
        command_line += " --threads 2"
    psim_command = [*PSIM_COMMAND, *command_line.split(), "-o", "a.h5", "--force"]
    command = [sys.executable, "-c", PRINT_PEAK_RSS_SCRIPT, *psim_command]
    return int(subprocess.run(command, capture_output=True, check=True).stdout) / 1000


def get_output_megabytes():
    return Path("a.h5").stat().st_size / 1e6


@full
def test_peak_memory_of_simulation_is_bounded():
    default_peak = measure_peak_megabytes("output-noise")
    assert default_peak < 400
    assert measure_peak_megabytes("output-noise --alpha-max 1000") < default_peak + 10

    per_student_run = "output-noise --inputs gaussian --n 100 --alpha-max 1 --students 2e5"
    per_student_peak = measure_peak_megabytes(per_student_run)
    assert per_student_peak < 1.5 * get_output_megabytes() + 400

    means_only_run = "output-noise --inputs gaussian --n 4 --alphas 0.25 --means-only"
    large_peak = measure_peak_megabytes(f"{means_only_run} --students 1.2e7")
    small_peak = measure_peak_megabytes(f"{means_only_run} --students 2e6")
    assert large_peak < small_peak + 30

    # The training set of each student occupies 20 MB.
    training_set_run = "regression --n 500 --training-set 20 --alphas 1 --students 60"
    assert measure_peak_megabytes(training_set_run) < default_peak + 200


@full
def test_peak_memory_of_merge_does_not_grow_with_input_count():
    input_paths, peaks = [], []
    for seed in range(4):
        path = f"{seed}.nc"
        simulate(inputs="gaussian", n=100, alpha_max=1, students=10**5, seed=seed, output=path)
        input_paths.append(path)
        peaks.append(measure_peak_megabytes(f"merge {' '.join(input_paths)}"))
    assert peaks[-1] < min(peaks[1] + 40, get_output_megabytes() * 0.6)
    # pytest retains temporary directories, and these files are large.
    for large_file in Path().iterdir():
        large_file.unlink()
