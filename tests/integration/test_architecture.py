"""The import layers, the generated type declarations, and execution without the JIT compiler."""

import ast
import os
import re
import subprocess
import sys
from pathlib import Path

import numpy as np
import pytest
from helpers import ROOT, full, simulate, start_command, wait_for_exit

from perceptron_sim import load
from perceptron_sim.config.options import OPTIONS
from perceptron_sim.keywords import Options
from perceptron_sim.model.parameters import ModelParameters
from perceptron_sim.model.parts import PARAMETERS

PACKAGE_DIRECTORY = ROOT / "perceptron_sim"
# A layer may import only the layers that precede it.
PACKAGE_LAYERS = (
    *("errors", "limits", "parsing", "formulas", "hashing", "arrays", "files", "resources"),
    *("versions", "jit"),
    *("user_code", "data", "model", "kernels", "quadrature", "metrics", "theory", "engines"),
    *("results", "config", "execution", "slurm", "analysis", "plots", "papers", "keywords"),
    *("api", "cli"),
)
ENGINE_LAYERS = ("overlaps", "weights", "gpu")


def iter_imported_names(path):
    """Yield the absolute name of each import in the module `path`, including local imports."""
    package = path.relative_to(ROOT).parts[:-1]
    for node in ast.walk(ast.parse(path.read_text())):
        if isinstance(node, ast.Import):
            yield from (alias.name for alias in node.names)
        elif isinstance(node, ast.ImportFrom):
            parent = package[: len(package) + 1 - node.level] if node.level else ()
            for alias in node.names:
                yield ".".join(filter(None, (*parent, node.module, alias.name)))


def list_subpackages(directory):
    return [path.parent.name for path in directory.glob("*/__init__.py")]


@full
@pytest.mark.parametrize(
    ("directory", "layers"),
    [(PACKAGE_DIRECTORY, PACKAGE_LAYERS), (PACKAGE_DIRECTORY / "engines", ENGINE_LAYERS)],
    ids=["perceptron_sim", "engines"],
)
def test_no_layer_imports_a_later_layer(directory, layers):
    subpackages = set(list_subpackages(directory))
    modules = {path.stem for path in directory.glob("*.py")}
    assert subpackages <= set(layers) <= subpackages | modules
    prefix = ".".join(directory.relative_to(ROOT).parts) + "."
    for path in directory.rglob("*.py"):
        layer = path.relative_to(directory).parts[0].removesuffix(".py")
        if layer in layers:
            imported_layers = {
                name.removeprefix(prefix).partition(".")[0]
                for name in iter_imported_names(path)
                if name.startswith(prefix)
            }
            assert imported_layers.isdisjoint(layers[layers.index(layer) + 1 :]), path


def test_only_the_jit_backend_imports_numba():
    for path in PACKAGE_DIRECTORY.rglob("*.py"):
        libraries = {name.partition(".")[0] for name in iter_imported_names(path)}
        assert path.parent.name == "backend" or "numba" not in libraries, path


def test_only_the_adapter_imports_the_internals_of_numba():
    public_modules = ("numba.types", "numba.extending")
    importing_files = {
        path.name
        for path in PACKAGE_DIRECTORY.rglob("*.py")
        for name in iter_imported_names(path)
        if name.startswith("numba.") and not name.startswith(public_modules)
    }
    assert importing_files == {"numba_adapter.py"}


@pytest.mark.parametrize("name", ["decay", "normalize"])
def test_numerical_packages_do_not_read_the_parameter_of_a_part(name):
    """They may test for the part's `Effect`, but must use the quantities that the part defines."""
    access_pattern = re.compile(rf"""["']{name}["']|\.{name}\b""")
    for package in ("engines", "theory", "quadrature", "metrics"):
        for path in (PACKAGE_DIRECTORY / package).rglob("*.py"):
            assert not access_pattern.search(path.read_text()), path
    # Positive control: the pattern matches each way to read a parameter.
    assert access_pattern.search(f"model.parameters.{name}")
    assert access_pattern.search(f'model.values["{name}"]')
    assert access_pattern.search(f'model.get_stage_value("{name}", stage)')


def test_generated_type_declarations_are_up_to_date():
    assert list(Options.__annotations__) == list(OPTIONS), "run scripts/keywords"
    assert list(ModelParameters.__annotations__) == list(PARAMETERS), "run scripts/keywords"


def check_parameter_access(name):
    """Run mypy on a function that returns `model.parameters.NAME`, and return the process."""
    path = Path(f"read_{name}.py")
    path.write_text(
        "from perceptron_sim.model.model import Model\n"
        "def get_parameter(model: Model) -> float:\n"
        f"    return model.parameters.{name}\n"
    )
    options = [f"--config-file={ROOT / 'pyproject.toml'}", "--follow-imports=silent"]
    return subprocess.run(
        [sys.executable, "-m", "mypy", *options, path],
        env=os.environ | {"MYPYPATH": str(ROOT)},
        capture_output=True,
        text=True,
        check=False,
    )


@full
def test_mypy_rejects_a_misspelt_model_parameter():
    correct = check_parameter_access("momentum")
    assert correct.returncode == 0, correct.stdout + correct.stderr
    misspelt = check_parameter_access("momentun")
    assert misspelt.returncode == 1, misspelt.stdout + misspelt.stderr
    assert '"ModelParameters" has no attribute "momentun"' in misspelt.stdout


@full
def test_run_and_show_do_not_import_xarray():
    environment = {"PYTHONPROFILEIMPORTTIME": "1"}
    for command_line in ("output-noise --inputs gaussian --alphas 1 -o a.h5", "show a.h5"):
        import_log = wait_for_exit(start_command(command_line, env=environment))
        assert "h5py" in import_log and "xarray" not in import_log and "pandas" not in import_log


SCENARIO_OPTIONS = {
    "output-noise": {"inputs": "gaussian", "alphas": [1, 100]},
    "clustered": {"n": 24, "alphas": [2]},
    "regression": {"spectrum": 0.1},
    "committee": {},
    "multiclass": {"training_set": 2},
}


@full
@pytest.mark.parametrize("scenario", SCENARIO_OPTIONS)
def test_run_without_jit_matches_the_compiled_run(scenario):
    options = {"n": 12, "students": 2, "alphas": [1, 2], "seed": 1} | SCENARIO_OPTIONS[scenario]
    options |= {"scenario": scenario, "no_theory": scenario in ("output-noise", "regression")}
    code = f"import perceptron_sim, sys; perceptron_sim.simulate(**{options}, output='a.h5'); "
    code += "assert 'numba' not in sys.modules"
    subprocess.run(
        [sys.executable, "-c", code], env=os.environ | {"NUMBA_DISABLE_JIT": "1"}, check=True
    )
    interpreted, compiled = load("a.h5"), simulate(**options)
    for name in {"eps_g", "eps_g_theory"} & set(compiled):
        np.testing.assert_allclose(interpreted[name], compiled[name], rtol=1e-3)


def test_rule_can_print_and_enter_the_debugger_without_jit():
    Path("r.py").write_text(
        "def f(alpha):\n    print('at', alpha)\n    breakpoint()\n    return 1\n"
    )
    command_line = "output-noise --rule r.py:f --n 4 --alphas 0.5 --students 1 --no-theory"
    process = start_command(command_line, env={"NUMBA_DISABLE_JIT": "1"}, stdin=subprocess.PIPE)
    stdout, _ = process.communicate("continue\np 4 * alpha + 100\ncontinue\n", timeout=60)
    assert process.returncode == 0 and "at 0.25" in stdout and "101.0" in stdout
