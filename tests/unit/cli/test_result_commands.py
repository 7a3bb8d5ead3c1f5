"""The output of `psim show` and `psim export`."""

import csv
import json
from pathlib import Path

import pytest
from helpers import full

from perceptron_sim import load

SMALL_RUN = "output-noise --inputs gaussian --n 100 --students 8 --alpha-max 20 --points 8 --seed 1"


def read_csv_rows(text):
    return list(csv.DictReader(text.splitlines()))


def test_show_prints_parameters_and_data_as_text_and_json(psim):
    psim(f"{SMALL_RUN} --students 1 --sweep lam=0,0.1 -o a.h5")
    stdout = psim("show a.h5").stdout
    for expected_text in ("seed: 1", "sweep lam", "n=100", "eps_g_theory"):
        assert expected_text in stdout
    # `parse_constant` is called for NaN and Infinity, which are not valid JSON.
    report = json.loads(psim("show a.h5 --json").stdout, parse_constant=pytest.fail)
    assert report["parameters"]["n"] == 100 and report["data"]["eps_g_sem"][0][0] is None
    assert report["data"]["eps_g_mean"] == load("a.h5").eps_g_mean.values.tolist()
    assert "one student" in psim("compare a.h5", code=2).stderr


@full
def test_export_writes_exact_values_and_does_not_overwrite_other_files(psim):
    # A spreadsheet would evaluate this file name as a formula, so the export must escape it.
    Path("=1+1.py").write_text("def f():\n    return 1.0\n")
    psim(f"{SMALL_RUN} --sweep rule==1+1.py:f,adaptive -o a.h5")
    result = load("a.h5")
    psim("export a.h5 -o a.csv")
    rows = read_csv_rows(Path("a.csv").read_text())
    assert [float(row["eps_g_mean"]) for row in rows] == result.eps_g_mean.values.ravel().tolist()
    assert rows[0]["rule"] == "'=1+1.py:f"
    assert rows[0]["lam_hat_mean"] == ""
    assert rows[-1]["alpha"] == "20.0"
    psim("export a.h5 -o a.csv --per-student")
    rows = read_csv_rows(Path("a.csv").read_text())
    assert [float(row["q"]) for row in rows] == result.q.values.ravel().tolist()
    assert "exists" in psim("export a.h5 -o =1+1.py", code=2).stderr
    psim("export a.h5 -o a.h5 --force", code=2)
    psim(f"{SMALL_RUN} --lam 0.2 -o b.h5")
    rows = read_csv_rows(psim("export a.h5 b.h5 -o -").stdout)
    assert [rows[-1][key] for key in ("file", "lam", "rule")] == ["b.h5", "0.2", "optimal"]
