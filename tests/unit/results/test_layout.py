"""Reading of results that other programs have sorted, sliced, rewritten, opened or corrupted."""

import csv
import io
from pathlib import Path

import h5py
import numpy as np
import pytest
import xarray
from helpers import EXAMPLE_RULES, assert_same_run, full, simulate, start_command, wait_for_exit

import perceptron_sim
from perceptron_sim import load

SWEEP_OPTIONS = {
    "inputs": "gaussian",
    "n": 50,
    "students": 6,
    "alphas": [1, 2, 4, 8],
    "no_theory": False,
    "sweep": {"lam": [0.3, 0.1, 0.2], "rule": ["optimal", "hebb"]},
}
SMALL_RUN = "output-noise --inputs gaussian --n 20 --alphas 1,2 --students 4 --seed 1 --no-theory"
TRANSFORMS = {
    "unchanged": lambda result: result,
    "sorted": lambda result: result.sortby("lam").sortby("rule"),
    "reversed": lambda result: result.isel(alpha=slice(None, None, -1)),
    "transposed": lambda result: result.transpose(),
    "sliced": lambda result: result.isel(lam=[2, 0], alpha=slice(1, None)),
    "selected": lambda result: result.sel(lam=0.1),
    "one point": lambda result: result.sel(lam=0.1, rule="hebb"),
    "fewer students": lambda result: result.isel(student=[4, 1, 2]),
}


@full
@pytest.mark.parametrize("engine", ["netcdf4", "h5netcdf"])
@pytest.mark.parametrize("transform_name", TRANSFORMS)
def test_commands_read_result_transformed_by_xarray(psim, transform_name, engine):
    original = simulate(**SWEEP_OPTIONS)
    transformed = TRANSFORMS[transform_name](original)
    transformed.to_netcdf("b.nc", engine=engine)
    loaded = load("b.nc")
    expected_errors = transformed.eps_g.reset_coords(drop=True).sortby("alpha")
    expected_errors = expected_errors.transpose(*loaded.eps_g.dims)
    assert loaded.eps_g.equals(expected_errors)
    np.testing.assert_allclose(loaded.eps_g_mean, expected_errors.mean("student"))
    rows = [*csv.DictReader(io.StringIO(psim("export b.nc -o -").stdout))]
    assert len(rows) == loaded.eps_g_mean.size
    for row in rows:
        point = {"lam": float(row.get("lam", 0.1)), "rule": row.get("rule", "hebb")}
        expected_theory = original.eps_g_theory.sel(point).sel(alpha=float(row["alpha"]))
        assert float(row["eps_g_theory"]) == expected_theory
    for command_line in ("show", "compare", "fit --from 1", "merge -o c.h5"):
        psim(command_line, "b.nc")
    assert_same_run(load("c.h5"), loaded)
    psim("run --config b.nc -o replay.h5")
    np.testing.assert_allclose(load("replay.h5").eps_g_theory, loaded.eps_g_theory)


@full
@pytest.mark.parametrize("file_format", ["NETCDF4", "NETCDF4_CLASSIC", "NETCDF3_64BIT"])
@pytest.mark.parametrize("seed", [1, 2, 3])  # These give checksums both below and above 2³¹.
def test_commands_read_packed_and_classic_netcdf(psim, file_format, seed):
    original = simulate(**SWEEP_OPTIONS, seed=seed)
    packing = {"dtype": "int16", "scale_factor": 1e-4, "add_offset": 0.25, "_FillValue": -9999}
    original.r_theory[0, 0, 0] = np.nan
    original.to_netcdf(
        "b.nc", format=file_format, encoding=dict.fromkeys(("eps_g", "r_theory"), packing)
    )
    xarray.testing.assert_allclose(load("b.nc"), original, atol=1e-4)
    for command_line in ("show", "compare", "merge -o c.h5", "run -o replay.h5 --config"):
        psim(command_line, "b.nc")
    assert_same_run(load("c.h5"), load("b.nc"))


def test_saved_slice_is_not_treated_as_full_result():
    perceptron_sim.save(simulate(**SWEEP_OPTIONS).isel(alpha=[0, 1]), "a.h5")
    with pytest.raises(ValueError, match="another configuration"):
        simulate(**SWEEP_OPTIONS, output="a.h5")
    with pytest.raises(ValueError, match="force=True"):
        perceptron_sim.save(simulate(**SWEEP_OPTIONS), "a.h5")


@pytest.mark.parametrize(
    ("transform", "expected_message"),
    [
        (lambda result: result.sel(lam=0.1, drop=True), "without drop=True"),
        (lambda result: result.mean("student", keep_attrs=True), "eps_g has no student dimension"),
        (lambda result: result.where(result.student < 3), "sel or isel"),
        (lambda result: result.where(result.alpha > 1), "sel or isel"),
    ],
)
def test_save_rejects_dropped_or_broadcast_dimensions(transform, expected_message):
    with pytest.raises(ValueError, match=expected_message):
        perceptron_sim.save(transform(simulate(**SWEEP_OPTIONS)), "a.h5")


def test_result_loads_while_open_in_h5py_or_xarray():
    result = simulate(**SWEEP_OPTIONS, output="a.h5")
    for open_file in (h5py.File, xarray.open_dataset):
        with open_file("a.h5"):
            assert load("a.h5").identical(result)


@pytest.mark.parametrize("command_line", ["show", "export -o a.csv", "merge -o b.h5", "compare"])
def test_corruption_inside_dataset_is_detected(psim, command_line):
    result = simulate(inputs="gaussian", alpha_max=1, no_theory=False, output="a.h5")
    content = bytearray(Path("a.h5").read_bytes())
    offset = content.index(result.eps_g.values[50, :4].tobytes())
    content[offset : offset + 4096] = bytes(4096)
    Path("a.h5").write_bytes(content)
    assert "damaged" in psim(command_line, "a.h5", code=2).stderr


@full
def test_corruption_at_random_offsets_never_yields_wrong_values():
    result = simulate(**SWEEP_OPTIONS, output="a.h5")
    content = Path("a.h5").read_bytes()
    for offset in np.random.default_rng(1).integers(len(content) - 64, size=60):
        Path("b.h5").write_bytes(content[:offset] + bytes(64) + content[offset + 64 :])
        try:
            loaded = load("b.h5")
        except perceptron_sim.BadInput:
            continue
        assert loaded.equals(result) and loaded.attrs["spec"] == result.attrs["spec"]


def test_result_does_not_contain_home_directory(tmp_path):
    command_line = f"output-noise --inputs gaussian --alphas 1 -o {tmp_path}/a.h5"
    wait_for_exit(start_command(command_line, env={"HOME": str(tmp_path)}))
    assert load("a.h5").attrs["command"].startswith("psim output-noise")
    assert str(tmp_path).encode() not in Path("a.h5").read_bytes()


@full
def test_merged_rules_keep_their_separate_parameters(psim):
    Path("r.py").write_text(EXAMPLE_RULES.read_text() + "\ng = lambda x, kappa=0.5: x < kappa\n")
    psim(f"{SMALL_RUN} --rule r.py:margin -o f.h5")
    psim(f"{SMALL_RUN} --rule r.py:g --set kappa=1.5 -o g.h5")
    psim("merge f.h5 g.h5 -o merged.h5")
    merged = load("merged.h5")
    assert merged.kappa.sel(rule=["r.py:margin", "r.py:g"]).values.tolist() == [0.5, 1.5]
    psim("run --config merged.h5 --sweep rule=r.py:g,r.py:margin -o replay.h5")
    assert_same_run(load("replay.h5"), merged)


@full
def test_rule_parameter_named_like_an_option_is_stored_separately(psim):
    Path("r.py").write_text("def f(rate=1.0):\n    return rate\n")
    assert "--set rate" in psim(f"{SMALL_RUN} --rule r.py:f --rate 2", code=2).stderr
    psim(f"{SMALL_RUN} --rule r.py:f --set rate=2 -o user.h5")
    psim(f"{SMALL_RUN} --rule hebb --rate 2 -o hebb.h5")
    result = load("user.h5")
    assert result.q.equals(load("hebb.h5").q)
    assert (result.attrs["rate"], result.attrs["rule_rate"]) == (1, 2)


@full
def test_merged_grid_of_runs_equals_sweep(psim):
    for lam in (0.1, 0.2):
        for rate in (1, 2, 3):
            psim(f"{SMALL_RUN} --lam {lam} --rate {rate} -o {lam}-{rate}.h5")
    psim("merge . -o all.nc")
    psim(f"{SMALL_RUN} --sweep lam=0.1,0.2 --sweep rate=1,2,3 -o swept.nc")
    assert load("all.nc").equals(load("swept.nc"))
    Path("0.2-3.h5").unlink()
    assert "no run at lam = 0.2, rate = 3" in psim("merge . -o b.nc", code=2).stderr
