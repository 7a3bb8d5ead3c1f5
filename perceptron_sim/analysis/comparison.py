"""Test whether the simulated mean of ε_g agrees with the theory."""

import numpy as np
from scipy.special import stdtrit
from xarray import DataArray, Dataset

from .. import parsing
from ..errors import BadInput
from .selection import (
    StatisticArrays,
    compute_statistic,
    get_parameter,
    normalize_dataset,
    parse_spec,
)

# The probability that a correct dataset fails, if ε_g is normally distributed and N is infinite.
FALSE_POSITIVE_RATE = 0.002
# The relative accuracy of a theory whose averages are exact or computed by ordinary quadrature.
_SOLVER_RTOL = 1e-6
# The additional relative error of a theory by quasi-Monte Carlo (QMC) quadrature.
_QMC_RTOL = 1e-3
# The multiple of `eps_g_theory_error` that is allowed, since that is only an estimate.
_QMC_ERROR_FACTOR = 2
# The rounding error relative to the theory's maximum: a small ε_g is a difference of float64s.
_ROUNDING_RTOL = 1e-14
# Students leave a saddle gradually, and deviate by about a tenth at `theory_holds_until`.
_DEPARTURE_RTOL = 0.15
# The multiple of each finite-size term's order of magnitude that is allowed.
_FINITE_SIZE_FACTOR = 3
# The statistical and the finite-size allowance are each at most this multiple of the theory.
# Otherwise diverging students would pass because of their large standard error.
_MAX_RELATIVE_ALLOWANCE = 3
_MAX_TOLERANCE = 1e6
# This replaces a divisor of 0.
_MIN_DIVISOR = 1e-300


def compare_with_theory(
    dataset: Dataset, tolerance: object = None, dataset_name: object = "this dataset"
) -> Dataset:
    """Test |mean − theory| of ε_g against its statistical, finite-size and numerical errors.

    Args:
        tolerance: The finite-size allowance, relative to the theory. By default it is estimated
            from the standard deviation over students.
        dataset_name: The name of the dataset in error messages.

    Returns:
        For each point, the verdict `passed`, the counts of α that were checked and that failed, and
        the compared values at `worst_alpha`, where the difference is largest for its allowance.
    """
    dataset = normalize_dataset(dataset)
    parse_tolerance = parsing.make_float_parser(0, _MAX_TOLERANCE)
    relative_tolerance = parsing.parse_value(parse_tolerance, tolerance, "--tolerance")
    mean, sem, theory = _get_compared_curves(dataset, dataset_name)
    # With --stop, the mean is also NaN once a student has stopped, which is not a failure.
    may_stop = parse_spec(dataset).get("stop", False) & get_parameter(dataset, "failed_at").isnull()
    has_failed = mean.isnull() & ~may_stop
    is_checked = theory.notnull() & (mean.notnull() | has_failed)
    if not is_checked.any():
        raise BadInput(
            f"in {dataset_name} a student has stopped before any α with a theory; drop --stop"
        )

    # This is the two-sided critical value of Student's t, with Bonferroni's correction.
    student_count = get_parameter(dataset, "students")
    critical_t = -stdtrit(student_count - 1, FALSE_POSITIVE_RATE / 2 / int(is_checked.sum()))
    max_allowance = _MAX_RELATIVE_ALLOWANCE * theory
    if relative_tolerance is None:
        standard_deviation = sem * student_count**0.5
        finite_size = _estimate_finite_size_shift(dataset, mean, standard_deviation, max_allowance)
    else:
        finite_size = relative_tolerance * theory
    systematic_allowance = finite_size + _estimate_theory_error(dataset, theory)
    total_allowance = (critical_t * sem).clip(max=max_allowance) + systematic_allowance

    difference = mean - theory
    is_within_allowance = abs(difference) <= total_allowance
    failure_count = (has_failed | (is_checked & ~is_within_allowance)).sum("alpha")
    allowance_fraction = (abs(difference) / total_allowance.clip(_MIN_DIVISOR)).fillna(np.inf)
    worst_index = allowance_fraction.where(is_checked, -1).argmax("alpha")
    summary = {
        "passed": failure_count == 0,
        "failures": failure_count,
        "checked": is_checked.sum("alpha"),
        "unchecked": (~is_checked).sum("alpha"),
        "failed": has_failed.any("alpha"),
    }
    curves = {
        "tolerance": systematic_allowance / theory,
        "worst_alpha": mean.alpha + 0 * is_checked,  # Adding zeros broadcasts it over the points.
        "eps_g_mean": mean,
        "eps_g_sem": sem,
        "eps_g_theory": theory,
        "difference": difference,
        "allowed": total_allowance,
    }
    summary |= {name: curve.isel(alpha=worst_index, drop=True) for name, curve in curves.items()}
    report = Dataset(summary).assign(standard_errors=critical_t + 0 * failure_count)
    return report.drop_vars("alpha", errors="ignore").transpose(*failure_count.dims)


def _get_compared_curves(dataset: Dataset, dataset_name: object) -> StatisticArrays:
    """Return the mean, standard error and theory of ε_g, or raise BadInput if one is missing."""
    if "eps_g_mean" not in dataset:
        raise BadInput(f"{dataset_name} has no eps_g_mean; compare a result of psim run")
    curves = compute_statistic(dataset, "eps_g", "mean")
    if curves.theory.isnull().all():
        reason = "it has no eps_g_theory, or none that holds at these α"
        for column_name in ("theory_omission", "theory_failure"):
            reason = get_parameter(dataset, column_name, reason).values.flat[0] or reason
        raise BadInput(f"{dataset_name} has no theory to compare with: {reason}")
    if (get_parameter(dataset, "students") < 2).any():
        raise BadInput(
            f"{dataset_name} has only one student, so no standard error; use --students 2 or more"
        )
    return curves


def _estimate_theory_error(dataset: Dataset, theory: DataArray) -> DataArray:
    """Return a bound on the error of `theory`.

    It covers the ODE solver, rounding, the students' gradual departure before `theory_holds_until`,
    and any quasi-Monte Carlo quadrature.
    """
    error = _SOLVER_RTOL * theory + _ROUNDING_RTOL * theory.max("alpha")
    max_alpha = get_parameter(dataset, "theory_holds_until", np.inf)
    error = error + _DEPARTURE_RTOL * theory * dataset.alpha / max_alpha.clip(_MIN_DIVISOR)
    if (qmc_error := dataset.get("eps_g_theory_error")) is not None:
        error = error + _QMC_ERROR_FACTOR * qmc_error.fillna(0)
        error = error + _QMC_RTOL * theory * qmc_error.notnull()
    return error


def _estimate_finite_size_shift(
    dataset: Dataset, mean: DataArray, standard_deviation: DataArray, max_shift: DataArray
) -> DataArray:
    """Return a bound on how far finite N shifts the `mean` of ε_g from the theory.

    A smooth function of fluctuating overlaps is shifted by a multiple of their variance. The drift
    of each step has an error of order 1/N, which is the `standard_deviation` over students divided
    by √N. The sum of these two is limited to `max_shift`. Binary inputs add the gap between the
    counted error and the theory's formula, and biased bits add the effect of their lower variance.
    """
    n = get_parameter(dataset, "n")
    variance_term = _FINITE_SIZE_FACTOR * standard_deviation**2 / mean.clip(_MIN_DIVISOR)
    drift_term = _FINITE_SIZE_FACTOR * standard_deviation / n**0.5
    is_binary = get_parameter(dataset, "inputs") == "binary"
    variance_deficit = is_binary * get_parameter(dataset, "rho") ** 2 / n
    gap = abs(dataset.eps_gap_mean).fillna(0) if "eps_gap_mean" in dataset else 0
    return (variance_term + drift_term).clip(max=max_shift) + gap + variance_deficit * mean
