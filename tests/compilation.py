"""Functions that evaluate a scalar kernel function in compiled and in interpreted form."""

import numba
import numpy as np

from perceptron_sim.jit.backend.compiler import FunctionCompiler


def compile_function(function, low_precision=False):
    """Return a numba dispatcher of `function`, as psim would compile it into a kernel."""
    return FunctionCompiler(low_precision=low_precision).convert_value(function)


def evaluate_compiled(function, values, *arguments, low_precision=False):
    """Return the array of `function(value, *arguments)` over `values`, from compiled code."""
    dispatcher = compile_function(function, low_precision)
    map_values = numba.njit(lambda values: [dispatcher(value, *arguments) for value in values])
    return np.array(map_values(values))


def evaluate_low_precision(function, values, *arguments):
    """Like `evaluate_compiled`, but with the shorter polynomials that the engines use."""
    return evaluate_compiled(function, values, *arguments, low_precision=True)


def evaluate_interpreted(function, values, *arguments):
    """Return the array of `function(value, *arguments)` over `values`, from plain Python."""
    return np.array([function(value, *arguments) for value in values.tolist()])
