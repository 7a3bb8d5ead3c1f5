"""What the adapter assumes of numba's internals. After an upgrade, a failure names what changed."""

import pkgutil

import numba
import numpy as np
import pytest
from compilation import compile_function
from helpers import full

from perceptron_sim.jit.composition import define_function

INTERNAL_NAMES = (
    *(
        f"numba.core.codegen:JITCodeLibrary.{name}"
        for name in (
            "codegen",
            "finalize",
            "get_pointer_to_function",
            "_ensure_finalized",
            "_get_module_for_linking",
            "_optimize_functions",
        )
    ),
    "numba.core.codegen:JITCPUCodegen.set_env",
    "numba.core.compiler:DefaultPassBuilder.define_nopython_pipeline",
    "numba.core.dispatcher:Dispatcher.get_call_template",
    "numba.core.lowering:Lower.lower_binop",
    "numba.core.lowering:Lower.lower_getitem",
    "numba.core.lowering:Lower.lower_setitem",
    "numba.core.registry:cpu_target.target_context._registries",
    "numba.core.registry:cpu_target.target_context.call_conv.call_function",
    "numba.core.registry:cpu_target.target_context.load_additional_registries",
    "numba.core.types:BaseFunction.get_call_type",
    "numba.core.typed_passes:NativeLowering.lowering_class",
    "numba.np.linalg:ensure_blas",
)


@pytest.mark.parametrize("name", INTERNAL_NAMES)
def test_internal_name_exists(name):
    assert pkgutil.resolve_name(name) is not None


@full
@pytest.mark.parametrize("dtype", [np.float32, np.float64, np.int32, np.uint64])
def test_direct_lowering_of_indices_and_squares_matches_numpy(dtype):
    lines = ["row = x[i, j]", "x[j, i, -1] = row[k] ** 2 + x[i][j][np.uint64(1)] + len(row)"]
    function = define_function("update", ["x", "i", "j", "k"], lines, {"np": np})
    dispatcher = compile_function(function)
    run_compiled = numba.njit(lambda x, i, j, k: dispatcher(x, i, j, k))
    rng = np.random.default_rng(1)
    for indices in rng.integers(-3, 3, (50, 3)).tolist():
        expected = rng.integers(100, size=(3, 4, 5)).astype(dtype)
        actual = expected.copy()
        function(expected, *indices)
        run_compiled(actual, *indices)
        np.testing.assert_array_equal(actual, expected)
