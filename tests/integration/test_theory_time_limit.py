"""A run whose theory takes longer than `--time-limit` stops on time and can be resumed."""

import time
from pathlib import Path

import numpy as np
from helpers import full, start_command, wait_for_exit

from perceptron_sim import load


@full
def test_slow_theory_stops_at_time_limit_and_resumes(psim):
    line = "committee --teacher relu --bias-rate 1 --students 2 --seed 1"
    psim(f"{line} --alphas 0.1")  # fills the kernel cache, so the duration excludes compilation
    psim(f"{line} -o uninterrupted.h5")
    uninterrupted = load("uninterrupted.h5")
    time_limit, stop_count = uninterrupted.attrs["duration"] / 4, 0
    while not Path("a.h5").exists():
        process = start_command(f"{line} -o a.h5 --time-limit {time_limit:.2f}s")
        start_time = time.monotonic()
        exit_code = process.wait()
        wait_for_exit(process, 75 if exit_code else 0)
        stop_count += bool(exit_code)
        assert stop_count < 60 and time.monotonic() - start_time < time_limit + 15
    assert stop_count > 1
    np.testing.assert_array_equal(load("a.h5").eps_g_theory, uninterrupted.eps_g_theory)
