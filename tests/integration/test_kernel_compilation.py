"""Compilation across processes: the kernel cache, numba's settings and the target CPU."""

import os
import shutil
from pathlib import Path

import numpy as np
import pytest
from helpers import assert_same_run, full, simulate, start_command, wait_for_exit
from package_copy import copy_package_with_files

from perceptron_sim import load
from perceptron_sim.jit.machine import get_target_cpu
from perceptron_sim.theory import lsoda

pytestmark = full
OPTIONS = {"n": 20, "students": 4, "alphas": [1, 5], "inputs": "gaussian", "lam": 0.1}
COMMAND = "output-noise --n 20 --students 4 --alphas 1,5 --inputs gaussian --seed 1 --no-theory"


@pytest.fixture
def cache_env(tmp_path):
    """The environment variable that selects a new, empty kernel cache."""
    return {"PSIM_CACHE_DIR": str(tmp_path / "cache")}


@pytest.fixture
def warm_cache_env(cache_env, psim):
    """Like `cache_env`, but the cache starts as a copy of the shared one, with COMMAND's engine."""
    psim(f"{COMMAND} -o warm.h5")
    ignore = shutil.ignore_patterns(".*")  # another worker's temporary files
    shutil.copytree(os.environ["PSIM_CACHE_DIR"], cache_env["PSIM_CACHE_DIR"], ignore=ignore)
    return cache_env


def run_process(line, env=None, code=0):
    """Run `psim LINE` as a subprocess, assert its exit `code`, and return its standard error."""
    return wait_for_exit(start_command(line, env=env), code)


def replace_in_file(path, old_text, new_text):
    text = Path(path).read_text()
    assert old_text in text
    Path(path).write_text(text.replace(old_text, new_text))


def test_rule_is_recompiled_after_an_edit_but_not_after_a_parameter_change(warm_cache_env):
    Path("r.py").write_text(
        "import helper\nSCALE = 1.0\n"
        "def f(factor=1.0):\n    return factor * SCALE * helper.get_scale()\n"
    )
    Path("helper.py").write_text("def get_scale():\n    return 1.0\n")

    def run_rule(flags=""):
        """Return whether the run compiled anything, and its maximum Q."""
        stderr = run_process(f"{COMMAND} --rule r.py:f -o a.h5 --force {flags}", warm_cache_env)
        assert "compiling the" not in stderr
        return "compiling" in stderr, load("a.h5").q.values.max()

    has_compiled, q = run_rule()
    assert has_compiled
    assert run_rule() == (False, q)
    assert run_rule("--set factor=2") == (False, 4 * q)
    assert run_rule("--sweep factor=0.5,2") == (False, 4 * q)
    replace_in_file("r.py", "    return factor", "    # A comment.\n    return factor")
    assert run_rule() == (False, q)
    replace_in_file("r.py", "SCALE = 1", "SCALE = 2")
    assert run_rule() == (True, 4 * q)
    replace_in_file("helper.py", "return 1.0", "return 2.0")
    assert run_rule() == (True, 16 * q)


def test_edit_to_builtin_code_changes_the_curves_but_keeps_the_identity(warm_cache_env):
    copy_package_with_files({})
    run_process(f"{COMMAND} -o a.h5", warm_cache_env)
    replace_in_file(
        "perceptron_sim/jit/special.py", "return normal_pdf(t) *", "return 0.5 * normal_pdf(t) *"
    )
    assert "compiling the" not in run_process(f"{COMMAND} -o b.h5", warm_cache_env)
    assert (load("a.h5").q != load("b.h5").q).all()

    replace_in_file(
        "perceptron_sim/model/rules/optimal.py", "return (1 - 2 * lam) *", "return (1 - lam) *"
    )
    assert "already holds" in run_process(f"{COMMAND} -o b.h5", warm_cache_env)
    run_process(f"{COMMAND} -o c.h5", warm_cache_env)
    assert (load("b.h5").q != load("c.h5").q).all()


def test_warm_command_with_theory_imports_neither_numba_nor_scipy():
    line = "output-noise --alphas 1 --students 2 --force -o a.h5"
    run_process(line)
    imported_modules = run_process(line, {"PYTHONPROFILEIMPORTTIME": "1"})
    assert "h5py" in imported_modules and "numba" not in imported_modules
    assert ("scipy" in imported_modules) == (lsoda._load_extension() is None)


def test_edit_to_a_user_defined_rule_changes_the_identity():
    line = f"{COMMAND} --rule r.py:f"
    Path("r.py").write_text("def f(lam):\n    return 1 - 2 * lam\n")
    run_process(f"{line} -o a.h5")
    replace_in_file("r.py", "1 - 2 * lam", "1 - lam")
    assert "another configuration" in run_process(f"{line} -o a.h5", code=2)
    run_process(f"{line} --lam 0.2 -o b.h5")
    assert "the rule's code" in run_process("merge a.h5 b.h5 -o c.h5", code=2)


def test_concurrent_cold_starts_a_warm_start_and_a_corrupt_cache_give_the_same_result(cache_env):
    processes = [start_command(f"{COMMAND} -o {index}.h5", env=cache_env) for index in range(3)]
    for process in processes:
        wait_for_exit(process)

    # A warm start compiles nothing and imports no large library.
    stderr = run_process(f"{COMMAND} -o 3.h5", cache_env | {"PYTHONPROFILEIMPORTTIME": "1"})
    for fragment in ("compiling", "numba", "scipy", "xarray", "matplotlib"):
        assert fragment not in stderr

    for path in Path(cache_env["PSIM_CACHE_DIR"]).iterdir():
        path.write_bytes(path.read_bytes()[: path.stat().st_size // 2])
    assert "compiling" in run_process(f"{COMMAND} -o 4.h5", cache_env)
    for index in range(1, 5):
        assert_same_run(load("0.h5"), load(f"{index}.h5"))


def test_unwritable_cache_directory_causes_only_a_warning():
    env = {"PSIM_CACHE_DIR": "", "XDG_CACHE_HOME": "", "HOME": os.devnull}
    assert "PSIM_CACHE_DIR" in run_process(f"{COMMAND} -o a.h5", env)
    assert_same_run(load("a.h5"), simulate(**OPTIONS))


@pytest.mark.parametrize("variable_name", ["NUMBA_LOOP_VECTORIZE", "NUMBA_ENABLE_AVX", "NUMBA_OPT"])
def test_numba_setting_keeps_the_result_and_is_part_of_the_cache_key(cache_env, variable_name):
    line = "output-noise --alphas 1 --seed 1 --no-theory"
    run_process(f"{line} -o a.h5", cache_env | {variable_name: "0"})
    np.testing.assert_allclose(load("a.h5").eps_g, simulate(lam=0.1, alphas=[1]).eps_g, rtol=1e-4)
    if variable_name == "NUMBA_LOOP_VECTORIZE":
        assert "compiling" in run_process(f"{line} -o b.h5", cache_env)


@pytest.mark.parametrize(
    ("features", "flags"),
    [
        ("", "--rho 2 --eta 0.3 --omega 0.9"),
        ("", "--inputs gaussian"),
        ("+avx2", "--rho 2 --eta 0.3 --omega 0.9"),
        ("+avx2", "--rule hebb --training-set 0.3"),
    ],
)
def test_generic_cpu_target_agrees_with_the_native_target(psim, features, flags):
    if features not in get_target_cpu()[1]:
        pytest.skip(f"this CPU lacks {features}")
    line = f"output-noise --lam 0.1 --n 1100 --students 9 --alphas 1 --seed 1 --no-theory {flags}"
    psim(f"{line} -o a.h5")
    run_process(f"{line} -o b.h5", {"NUMBA_CPU_NAME": "generic", "NUMBA_CPU_FEATURES": features})
    native, generic = load("a.h5"), load("b.h5")
    assert "generic" in generic.attrs["cpu"]
    for name in {"eps_g", "eps_t"} & set(native.data_vars):
        np.testing.assert_allclose(generic[name], native[name], rtol=1e-5)
