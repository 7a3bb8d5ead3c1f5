"""Fit each curve of an observable in a dataset, against α, a swept option or another observable."""

from collections.abc import Mapping
from typing import NamedTuple

import numpy as np
import xarray
from xarray import DataArray, Dataset

from .. import parsing
from ..config.options import canonicalize_name
from ..errors import BadInput, format_suggestion
from . import selection
from .bootstrap import bootstrap_statistic
from .fit_models import FIT_MODELS, MIN_FIT_POINTS, FitData, FitModel, FitResult, fit_curve
from .selection import compute_statistic, find_alpha_index, get_parameter

# The number of failed points that a message lists.
_MAX_LISTED_POINTS = 12
# The default window in α is the last decade.
_DEFAULT_WINDOW_RATIO = 10
# The default start of the window is a quotient, which can exceed a recorded α by rounding.
_WINDOW_START_RTOL = 1e-12


class _FitSpecification(NamedTuple):
    """The validated arguments of `fit_dataset`.

    `dimension` is the dimension along which each curve runs: `against` if that is a swept option,
    and otherwise `alpha`.
    """

    y: str
    stat: str
    model: FitModel
    against: str
    dimension: str
    dataset_name: object


def fit_dataset(
    dataset: Dataset,
    y: str = "eps_g",
    stat: str = "mean",
    against: str = "alpha",
    at: float | None = None,
    start: float | None = None,
    end: float | None = None,
    law: str = "power",
    where: Mapping[str, object] = {},
    dataset_name: object = "this dataset",
) -> Dataset:
    """Fit the statistic `stat` of the observable `y`. The arguments are the options of `psim fit`.

    Args:
        against: The abscissa: "alpha", a swept option, or another observable.
        at: The α at which to take `y` in a fit against a swept option. The default is the last.
        start, end: The window, in α or in the swept option. The default is the last decade of α,
            or all values of the option.
        law: A key of `FIT_MODELS`.
        where: The values to keep of any dimension. With `student`, each is fitted separately.
        dataset_name: The name of the dataset in error messages.

    Returns:
        The fields of `fit_curve` over the remaining dimensions. The attributes describe the fit.
    """
    dataset = selection.filter_dataset(dataset, where)
    if "student" in map(canonicalize_name, where):
        students = (dataset.sel(student=[student]) for student in dataset.student.values)
        reports = [
            fit_dataset(student, y, stat, against, at, start, end, law, dataset_name=dataset_name)
            for student in students
        ]
        return xarray.concat(reports, dataset.student)
    dataset = selection.normalize_dataset(dataset)
    parse_positive = parsing.make_float_parser(0, exclude_min=True)
    start = parsing.parse_value(parse_positive, start, "--from")
    end = parsing.parse_value(parse_positive, end, "--to")
    law = parsing.parse_value(parsing.make_choice_parser(*FIT_MODELS), law, "--law")
    against = canonicalize_name(against)
    dimension = _find_fit_dimension(dataset, y, against)
    at = parsing.parse_value(parsing.make_float_parser(0), at, "--at")
    fit = _FitSpecification(y, stat, FIT_MODELS[law], against, dimension, dataset_name)

    # Once a single α is selected, curves can no longer be distinguished from parameters.
    parameter_names = selection.get_dependent_parameters(dataset)
    dataset = _select_fit_slice(dataset, fit, at)
    grid = dataset[dimension].values
    end = min(end or np.inf, grid[-1].item())
    start = start or (end / _DEFAULT_WINDOW_RATIO if dimension == "alpha" else grid[0].item())
    dataset = _select_window(dataset, fit, start, end)
    report = _fit_all_curves(dataset, fit)

    attributes = {
        "observable": y,
        "stat": stat,
        "law": law,
        "against": against,
        "along": dimension,
        "from": start,
        "to": end,
        "values": dataset.sizes[dimension],
        "method": _describe_error_method(dataset, y),
    }
    if dimension != "alpha" and not selection.is_passage(dataset, y):
        attributes["at"] = dataset.alpha.item()
    parameters, notes = _describe_dependent_parameters(dataset[parameter_names], dimension, report)
    if failure_note := _describe_failed_points(dataset, fit):
        notes.append(failure_note)
    attributes |= {"parameters": " ".join(parameters), "notes": "\n".join(notes)}
    return report.assign(parameters).drop_vars("alpha", errors="ignore").assign_attrs(attributes)


def _describe_error_method(dataset: Dataset, y: str) -> str:
    """Return the report's attribute `method`: how the errors of a fit to `y` are estimated."""
    if f"{y}_mean" not in dataset:
        return "the theory"
    if _has_student_curves(dataset, y):
        return "errors resampled over students"
    return "errors are upper bounds from the standard errors"


def _describe_dependent_parameters(
    parameters: Dataset, dimension: str, report: Dataset
) -> tuple[dict[str, DataArray], list[str]]:
    """Split the unswept `parameters` into those constant along `dimension`, and notes on the rest.

    The constant ones become variables of `report`, unless it has their name already. The others
    change together with the abscissa, so the fit does not show the effect of the abscissa alone.
    """
    constant_parameters, notes = {}, []
    for name in map(str, parameters):
        parameter = parameters[name]
        first_values = parameter.isel({dimension: 0}, drop=True, missing_dims="ignore")
        if name not in report and parameter.broadcast_equals(first_values):
            constant_parameters[name] = first_values
        else:
            distinct_values = list(dict.fromkeys(parameter.values.ravel().tolist()))
            first, last = (selection.format_stored_value(distinct_values[end]) for end in (0, -1))
            notes.append(f"{name} differs between the fitted points, from {first} to {last}")
    return constant_parameters, notes


def _find_excluded_points(dataset: Dataset, fit: _FitSpecification) -> DataArray:
    """Return a mask of the points that a fit against a swept option omits because they failed."""
    if fit.dimension == "alpha":
        return DataArray(False)
    failed_at = get_parameter(dataset, "failed_at")
    if selection.is_passage(dataset, fit.y):
        return failed_at.notnull()
    return failed_at <= selection.get_actual_alpha(dataset)


def _describe_failed_points(dataset: Dataset, fit: _FitSpecification) -> str:
    """Return a sentence that lists the points that `fit` omits, or "" if there are none."""
    is_excluded = _find_excluded_points(dataset, fit)
    if not is_excluded.any():
        return ""
    is_excluded = is_excluded.broadcast_like(dataset.examples)
    labels = [
        " ".join(f"{name}={dataset[name].values[index]}" for name, index in point.items())
        for point in selection.iter_indices(is_excluded, selection.get_swept_dimensions(dataset))
        if is_excluded.isel(point).any()
    ]
    sentence = f"failed points are not fitted: {', '.join(labels[:_MAX_LISTED_POINTS])}"
    if len(labels) > _MAX_LISTED_POINTS:
        sentence += f" and {len(labels) - _MAX_LISTED_POINTS} more"
    return sentence


def _find_fit_dimension(dataset: Dataset, y: str, against: str) -> str:
    """Return `against` if it is a numeric swept option, or "alpha" if it is α or an observable."""
    numeric_options = [
        name for name in selection.get_swept_dimensions(dataset) if dataset[name].dtype.kind in "if"
    ]
    if against in numeric_options:
        return against
    if selection.is_passage(dataset, y):
        raise BadInput(
            "a first-passage time does not depend on α, so fit it against a swept option, "
            "as in --against n"
        )
    curve_names = ["alpha", *selection.list_scalar_observables(dataset)]
    if against not in curve_names:
        hint = format_suggestion(against, [*numeric_options, *curve_names])
        raise BadInput(f"--against {against}: not a swept numeric option or an observable; {hint}")
    return "alpha"


def _select_fit_slice(dataset: Dataset, fit: _FitSpecification, at: float | None) -> Dataset:
    """For a fit against a swept option, select α = `at` and sort `dataset` by that option."""
    is_passage = selection.is_passage(dataset, fit.y)
    if at is not None and (fit.dimension == "alpha" or is_passage):
        raise BadInput(
            "--at selects the α of a curve that is fitted against a swept option; drop it"
        )
    if fit.dimension == "alpha":
        return dataset
    dataset = selection.ensure_alpha_dimension(dataset, fit.y)
    if is_passage and dataset.sizes["condition"] == 1:
        dataset = dataset.isel(condition=0, drop=True)
    alpha_index = find_alpha_index(dataset, at, fit.dataset_name)
    return dataset.isel(alpha=alpha_index).sortby(fit.dimension)


def _select_window(dataset: Dataset, fit: _FitSpecification, start: float, end: float) -> Dataset:
    """Return `dataset` from `start` to `end` along `fit.dimension`.

    If the model takes the logarithm of the abscissa, values that are not positive are omitted.
    """
    dimension = fit.dimension
    grid = dataset[dimension].values
    is_in_window = (grid >= start - abs(start) * _WINDOW_START_RTOL) & (grid <= end)
    if fit.model.uses_log_x:
        abscissa = _get_abscissa(dataset, dimension)
        # A point that has seen no example has no fit, and must not empty the others' window.
        is_usable = (abscissa > 0) | (abscissa.max(dimension) == 0)
        is_in_window &= is_usable.all([name for name in abscissa.dims if name != dimension]).values
    if is_in_window.sum() < MIN_FIT_POINTS:
        raise BadInput(
            f"{dimension} from {start:g} to {end:g} has {is_in_window.sum()} recorded points, too "
            f"few to fit (the minimum is {MIN_FIT_POINTS}); widen --from and --to, or record more"
        )
    return dataset.isel({dimension: is_in_window})


def _get_abscissa(dataset: Dataset, dimension: str) -> DataArray:
    """Return the coordinate of `dimension`; for `alpha`, the actual examples/N of each point."""
    return selection.get_actual_alpha(dataset) if dimension == "alpha" else dataset[dimension]


def _has_student_curves(dataset: Dataset, observable: str) -> bool:
    """Return whether `observable` is stored for several students, as a bootstrap requires."""
    return observable in dataset and dataset.sizes["student"] > 1


def _get_values_and_errors(
    dataset: Dataset, observable: str, stat: str, dataset_name: object
) -> tuple[DataArray, DataArray]:
    """Return `stat` of `observable` and its error; without a simulation, the theory and NaN."""
    value, error, theory = compute_statistic(dataset, observable, stat, dataset_name)
    return (value if f"{observable}_mean" in dataset else theory), error


def _fit_all_curves(dataset: Dataset, fit: _FitSpecification) -> Dataset:
    """Fit a curve along `fit.dimension` at each index of the observable's other dimensions."""
    is_against_observable = fit.against != fit.dimension
    x_stat = selection.get_central_statistic(fit.stat)
    y, y_errors = _get_values_and_errors(dataset, fit.y, fit.stat, fit.dataset_name)
    if is_against_observable:
        x, _ = _get_values_and_errors(dataset, fit.against, x_stat, fit.dataset_name)
    else:
        x = _get_abscissa(dataset, fit.dimension)
    # The bias is resampled as the mean, from which the theory is then subtracted.
    sample_offset = dataset[f"{fit.y}_theory"] if fit.stat == "bias" else DataArray(0.0)
    is_error = fit.y in ("eps_g", "eps_p") and fit.stat == x_stat
    is_probability = (get_parameter(dataset, "activation", "sign") == "sign") & is_error
    is_excluded = _find_excluded_points(dataset, fit)

    outer_dimensions = [str(name) for name in y.dims if name != fit.dimension]
    *curve_arrays, excluded_mask = (
        array.transpose(*outer_dimensions, fit.dimension).values
        for array in xarray.broadcast(x, y, y_errors, sample_offset, is_probability, is_excluded)
    )
    resampled_names = []
    if _has_student_curves(dataset, fit.y):
        resampled_names = [fit.y, fit.against] if is_against_observable else [fit.y]
    student_arrays = [
        array.transpose(*outer_dimensions, "student", fit.dimension).values
        for array in xarray.broadcast(*(dataset[name] for name in resampled_names))
    ]

    outer_shape = tuple(y.sizes[name] for name in outer_dimensions)
    results = []
    for index in np.ndindex(outer_shape):
        is_included = ~excluded_mask[index]
        curve_x, curve_y, curve_errors, curve_offset, curve_is_probability = (
            array[index][is_included] for array in curve_arrays
        )
        x_samples = y_samples = None
        if student_arrays and is_included.any():
            student_curves = [array[index][:, is_included] for array in student_arrays]
            y_samples = bootstrap_statistic(student_curves[0], fit.stat) - curve_offset
            if is_against_observable:
                x_samples = bootstrap_statistic(student_curves[1], x_stat)
        data = FitData(curve_x, curve_y, curve_errors, x_samples, y_samples)
        results.append(
            fit_curve(fit.model, data, fit.against == "alpha", bool(curve_is_probability.any()))
        )
    _validate_any_curve_fitted(dataset, fit, results)
    variables = {
        name: (outer_dimensions, np.reshape([result[name] for result in results], outer_shape))
        for name in results[0]
    }
    return Dataset(variables, y.isel({fit.dimension: 0}, drop=True).coords)


def _validate_any_curve_fitted(
    dataset: Dataset, fit: _FitSpecification, results: list[FitResult]
) -> None:
    """Raise BadInput with the first curve's verdict and a hint, if all `results` are NaN."""
    if not all(np.isnan(result[fit.model.slope_name]) for result in results):
        return
    verdict = str(results[0]["verdict"])
    if "infinite" in verdict:
        alternative = "--stat median, or " if fit.stat == "mean" else ""
        hint = f"try {alternative}a larger α (--alpha-max)"
    elif "failed" in verdict:
        hint = f"{_describe_failed_points(dataset, fit)}; see psim show"
    else:
        hint = "try another --from and --to"
    raise BadInput(f"{fit.dataset_name} cannot be fitted: {fit.y} {verdict}; {hint}")
