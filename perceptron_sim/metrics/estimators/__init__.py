"""The registry of error estimators: each file here defines one, named `ESTIMATOR`.

../estimator.py documents the interface. The files are discovered, so a new one needs no entry in
any list. All of them are imported when a run first needs an error, so a file must import a slow
library such as SciPy inside the function that uses it.
"""

from functools import cache

from ...model.part import import_submodules
from ..estimator import CountingEstimator, ErrorEstimator, GaussianEstimator


@cache
def get_estimators() -> tuple[ErrorEstimator, ...]:
    """Return all estimators in increasing order of `priority`, and of file name where it ties."""
    estimators = [module.ESTIMATOR for module in import_submodules(__name__)]
    return tuple(sorted(estimators, key=lambda estimator: estimator.priority))


def get_gaussian_estimators() -> list[GaussianEstimator]:
    """Return the estimators that work from order parameters, in the order in which to try them."""
    return [entry for entry in get_estimators() if isinstance(entry, GaussianEstimator)]


def get_counting_estimators() -> list[CountingEstimator]:
    """Return the estimators that count on binary inputs, in the order in which to try them."""
    return [entry for entry in get_estimators() if isinstance(entry, CountingEstimator)]
