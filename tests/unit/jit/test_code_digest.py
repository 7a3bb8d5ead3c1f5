"""A unit's cache key changes with the code that it reaches, and with nothing else.

Each test edits a copy of the package, and computes the keys in a new process without compiling.
"""

import enum
import functools
import json
import subprocess
import sys
from pathlib import Path

import pytest
from helpers import full
from package_copy import copy_package_with_files

from perceptron_sim.jit.code_digest import compute_code_digest
from perceptron_sim.jit.composition import define_function

PRINT_KEYS_SCRIPT = """
import json, math
from perceptron_sim.config.option_parsing import parse_options
from perceptron_sim.config.resolution import resolve_configuration
from perceptron_sim.engines import engine, selection
from perceptron_sim.jit import cache, code_digest, linker
from perceptron_sim.quadrature import integration_method
from perceptron_sim.theory.systems import one_unit_kernel

(model,) = resolve_configuration(parse_options({"scenario": "output-noise"})).models
programs = {}
for name in ("weights", "overlaps"):
    engine_class = selection.select_engine(name, model)
    shape = engine_class.get_kernel_shape(model, True)
    programs[name] = engine._build_program(engine_class, model.step, shape)
programs["theory"] = one_unit_kernel.build_program(
    model.step,
    integration_method.get_unit_shape(model, model.step),
    integration_method.select_integration_method(model),
)
linkers = {name: linker.KernelLinker(program, "", True) for name, program in programs.items()}
keys = {name: item.entry.symbol for name, item in linkers.items()}
keys["model"] = linkers["weights"].sequence_assembly
keys["user code"] = code_digest.compute_code_digest(lambda x: math.tanh(x), {}, False)
print(json.dumps({name: cache.get_entry_path(key, "").name for name, key in keys.items()}))
"""
ALL_KEYS = {"weights", "overlaps", "theory", "model", "user code"}
# By name: the file, the text in it, its replacement, and the keys that must change.
EDITS = {
    "rule": ("model/rules/optimal.py", "return (1 - 2 * lam) *", "return (1 - lam) *", {"model"}),
    "engine": ("engines/weights/bit_sweep.py", "0.5 * sum_product", "sum_product / 2", {"weights"}),
    "constant": ("engines/overlaps/skipping.py", "STEPS = 256", "STEPS = 512", {"overlaps"}),
    "driver": (
        "engines/driver.py",
        "record_index += 1",
        "record_index += 2",
        {"weights", "overlaps"},
    ),
    "array": ("quadrature/clenshaw_curtis.py", "(_ORDER) / 2", "(_ORDER) / 3", {"theory"}),
    "record": (
        "engines/weights/bit_state.py",
        "    scale: Row\n",
        "    scale: Row32\n",
        {"weights", "model"},
    ),
    "replacement of math.tanh": (
        "jit/special.py",
        "SATURATION = 20",
        "SATURATION = 21",
        {"user code"},
    ),
    "compiler": ("jit/backend/intrinsics.py", "COUNT = 4", "COUNT = 2", ALL_KEYS),
    "uncompiled code": ("engines/weights/inputs.py", 'bitorder="little"', 'bitorder="big"', set()),
}


def compute_keys():
    return json.loads(subprocess.check_output([sys.executable, "-c", PRINT_KEYS_SCRIPT]))


@pytest.fixture(scope="module")
def original_keys():
    return compute_keys()


@full
@pytest.mark.parametrize("edit", EDITS)
def test_edit_changes_exactly_the_keys_that_reach_it(original_keys, edit):
    copy_package_with_files({})
    name, old_text, new_text, expected_names = EDITS[edit]
    path = Path("perceptron_sim", name)
    assert old_text in path.read_text()
    path.write_text(path.read_text().replace(old_text, new_text))
    keys = compute_keys()
    assert {name for name in ALL_KEYS if keys[name] != original_keys[name]} == expected_names


def test_edits_to_comments_and_docstrings_change_no_key(original_keys):
    copy_package_with_files({})
    for path in Path("perceptron_sim").rglob("*.py"):
        text = path.read_text().replace('    """Return ', '    """Give\n')
        path.write_text(
            "# A new comment.\n" + text.replace("\n    return ", "\n    # Why.\n    return ")
        )
    assert compute_keys() == original_keys


def test_digest_covers_the_members_of_classes_that_internal_code_reads():
    def compute_digest(owner):
        function = define_function("f", ["x"], ["return x * owner.scale"], {"owner": owner})
        return compute_code_digest(function, {}, False)

    for build_class in (functools.partial(type, "A", ()), functools.partial(enum.IntEnum, "A")):
        first, equal, other = (compute_digest(build_class({"scale": k})) for k in (1, 1, 2))
        assert first == equal != other


def test_digest_of_a_function_that_recurses_through_a_partial_depends_on_its_argument():
    def compute_digest(scale):
        namespace = {"__name__": "user"}
        exec("def f(x, scale):\n    return g(x - scale) if x > 0 else x", namespace)
        namespace["g"] = functools.partial(namespace["f"], scale=scale)
        return compute_code_digest(namespace["f"], {}, False)

    assert compute_digest(1) == compute_digest(1) != compute_digest(2)
