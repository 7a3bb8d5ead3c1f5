"""SciPy's LSODA solver, which switches between methods for stiff and non-stiff equations.

Importing `scipy.integrate` takes as long as all the rest of a short command, because it imports
most of SciPy. With the SciPy releases listed here, the solver's extension module is loaded by
itself. Any other release is called through `scipy.integrate.odeint`, with the same results.
"""

import importlib.util
import warnings
from collections.abc import Callable
from functools import cache
from importlib.machinery import PathFinder
from pathlib import Path
from types import ModuleType

import numpy as np

from ..arrays import Array
from ..versions import get_package_version
from .systems.ode_system import IntegrationError

ACCURACY_FAILURE = "the ODE solver could not reach the required accuracy"
# In these releases the extension is thread-safe, and has the parameters below.
_DIRECT_SCIPY_RELEASES = ("1.17.",)
_EXTENSION_NAME = "scipy.integrate._odepack"
# The extension's parameters after the first three, in order, with the defaults of `odeint`.
# fmt: off
_ODEINT_DEFAULTS: dict[str, object] = {
    "args": (), "Dfun": None, "col_deriv": 0, "ml": -1, "mu": -1, "full_output": 0, "rtol": None,
    "atol": None, "tcrit": None, "h0": 0.0, "hmax": 0.0, "hmin": 0.0, "ixpr": 0, "mxstep": 0,
    "mxhnil": 0, "mxordn": 12, "mxords": 5, "tfirst": 0,
}
# fmt: on

StateFunction = Callable[[Array, float], Array]  # of the variables and the time


def solve_with_lsoda(
    compute_derivatives: StateFunction,
    variables: Array,
    times: Array,
    **options: float | Array | StateFunction,
) -> Array:
    """Return the solution [time, variable] from `variables` at `times[0]`, without overshooting.

    `times` must not decrease, and `options` are keywords of `scipy.integrate.odeint`.

    Raises:
        IntegrationError: The solver failed.
    """
    arguments = compute_derivatives, np.array(variables, float), np.array(times, float)
    if extension := _load_extension():
        keywords = _ODEINT_DEFAULTS | options | {"tcrit": times[-1:]}
        solution, status = extension.odeint(*arguments, *keywords.values())
        has_failed = status < 0
    else:
        from scipy.integrate import ODEintWarning, odeint

        with warnings.catch_warnings(action="ignore", category=ODEintWarning):
            solution, report = odeint(*arguments, tcrit=times[-1:], full_output=True, **options)
        has_failed = not report["message"].startswith(("Integration successful", "Nothing"))
    if has_failed:
        raise IntegrationError(ACCURACY_FAILURE)
    return np.asarray(solution)


@cache
def _load_extension() -> ModuleType | None:
    """Return SciPy's ODEPACK extension without importing SciPy, or None if that is unsupported."""
    package = importlib.util.find_spec("scipy")
    if not (
        package
        and package.origin
        and get_package_version("scipy").startswith(_DIRECT_SCIPY_RELEASES)
    ):
        return None
    spec = PathFinder.find_spec(_EXTENSION_NAME, [str(Path(package.origin).with_name("integrate"))])
    assert spec and spec.loader
    module = importlib.util.module_from_spec(spec)
    spec.loader.exec_module(module)
    return module
