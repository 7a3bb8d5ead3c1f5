"""The sharing of numba dispatchers by `FunctionCompiler`."""

from types import FunctionType

import numpy as np
from compilation import compile_function

from perceptron_sim.jit import special


def compile_closure(*captured_values):
    """Return the dispatcher of a new closure over `captured_values`."""

    def get_values():
        return captured_values

    # Only internal functions share dispatchers, so the closure gets the globals of a psim module.
    closure = FunctionType(get_values.__code__, vars(special), closure=get_values.__closure__)
    return compile_function(closure)


def test_closures_share_a_dispatcher_only_if_their_captured_values_are_identical():
    values = [1, 1.0, True, np.uint64(1), 0.0, -0.0, (1,), np.ones(1), np.zeros(1), special.exp]
    dispatchers = [compile_closure(value) for value in values]
    assert [compile_closure(value) for value in values] == dispatchers
    assert len(set(dispatchers)) == len(values)
