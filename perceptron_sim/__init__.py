"""Monte Carlo simulation of on-line perceptron learning, together with its exact N → ∞ theory."""

import time
from typing import TYPE_CHECKING

from .errors import BadInput, PsimError
from .jit.special import cos_pi, normal_cdf, normal_pdf, normal_ratio
from .model.rule import learning_rule
from .model.rules.optimal import optimal_weight

if TYPE_CHECKING:
    from .api import align, compare, fit, load, plot, save, simulate, solve_theory, tune

__version__ = "4.0.0"
# A seeded configuration gives the same numbers in all releases of one major version.
MAJOR_VERSION = int(__version__.partition(".")[0])
IMPORT_TIME = time.time()  # the kernel cache detects source files that were modified after this
__all__ = [
    "BadInput",
    "PsimError",
    "align",
    "compare",
    "cos_pi",
    "fit",
    "learning_rule",
    "load",
    "normal_cdf",
    "normal_pdf",
    "normal_ratio",
    "optimal_weight",
    "plot",
    "save",
    "simulate",
    "solve_theory",
    "tune",
]


def __getattr__(name: str) -> object:
    """Import the Python interface on first use, so that the command line starts without it."""
    if name not in __all__:
        raise AttributeError(f"module {__name__!r} has no attribute {name!r}")
    from . import api

    return getattr(api, name)


def __dir__() -> list[str]:
    return __all__
