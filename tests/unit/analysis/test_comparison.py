"""The verdicts and exit codes of `psim compare`.

Its error rates are tested in tests/verification/test_analysis_calibration.py.
"""

import json

import h5py
from helpers import full


@full
def test_diverging_or_failed_students_do_not_pass(psim):
    command_line = "regression --n 10 --students 200 --seed 1 --alphas 1,10,50,100"
    psim(f"{command_line} --rate 1.9 -o a.h5")
    assert "differs" in psim("compare a.h5", code=1).stdout
    psim(f"{command_line} --sweep rate=0.1,0.2,5 -o b.h5", code=1)
    assert "failed at rate=5" in psim("compare b.h5", code=1).stdout
    for flags in ("--fit", "--against rate"):
        assert "have failed" in psim(f"plot b.h5 -o b.png {flags}").stderr


@full
def test_deviation_fails_unless_within_tolerance_option(psim):
    psim("output-noise --seed 1 -o a.h5")
    assert json.loads(psim("compare a.h5 --json").stdout)["passed"]
    with h5py.File("a.h5", "r+") as file:
        file["eps_g_mean"][-1] *= 1.05
    assert "FAIL" in psim("compare a.h5", code=1).stdout
    psim("compare a.h5 --tolerance 0.06")
