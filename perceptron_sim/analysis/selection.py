"""Extract parameters, observables and statistics from a result's dataset, or from any slice of it.

A point is one combination of the swept options' values. An argument `dataset_name` names the
dataset in error messages.
"""

import itertools
import tomllib
from collections.abc import Iterator, Mapping, Sequence
from typing import NamedTuple, TypeVar

import numpy as np
from xarray import DataArray, Dataset, apply_ufunc

from .. import parsing
from ..arrays import Array
from ..config.options import canonicalize_name
from ..errors import BadInput, format_suggestion
from ..results import quantiles, schema
from ..results.dataset import convert_dataset_to_result, convert_result_to_dataset
from ..results.result import Spec

STATISTIC_NAMES = ("mean", "median", "var", "bias")
_NORMAL_KURTOSIS = 3
# The maximum number of values in one --where.
_MAX_REQUESTED_VALUES = 10**5
# The number of available values that an error message lists.
_MAX_LISTED_VALUES = 20

_Value = TypeVar("_Value")


def normalize_dataset(dataset: Dataset) -> Dataset:
    """Return `dataset` in the canonical layout, with its spec and means updated for any slicing.

    Per-student curves without a mean and a standard error get them.
    """
    dataset = convert_result_to_dataset(convert_dataset_to_result(dataset))
    for name, curves in list(dataset.items()):
        if {"student", "alpha"} <= set(curves.dims) and f"{name}_mean" not in dataset:
            dataset[f"{name}_mean"], dataset[f"{name}_sem"] = compute_mean_and_sem(curves)
    return dataset


def compute_mean_and_sem(curves: DataArray) -> tuple[DataArray, DataArray]:
    """Return the mean of `curves` over students, and its standard error."""
    sem = curves.std("student", skipna=False) / (curves.sizes["student"] - 1) ** 0.5
    return curves.mean("student", skipna=False), sem


def mask_invalid_theory(dataset: Dataset) -> Dataset:
    """Return `dataset` with NaN in each theory where α exceeds `theory_holds_until`."""
    if "theory_holds_until" not in dataset:
        return dataset
    masked_theories = {}
    for name, variable in dataset.items():
        observable, statistic = schema.split_dataset_name(str(name))
        if statistic == "theory":
            # The value of a first-passage time is itself an α.
            alpha = variable if is_passage(dataset, observable) else dataset.alpha
            masked_theories[name] = variable.where(~(alpha > dataset.theory_holds_until))
    return dataset.assign(masked_theories)


def parse_spec(dataset: Dataset) -> Spec:
    """Return the configuration that is stored in the attribute `spec` of `dataset`."""
    return tomllib.loads(dataset.attrs["spec"])


def is_passage(dataset: Dataset, observable: str) -> bool:
    """Return whether `observable` is the first-passage time, and not a rule's state so named."""
    return observable == "passage" and "conditions" in dataset.attrs


def ensure_alpha_dimension(dataset: Dataset, observable: str) -> Dataset:
    """Return a dataset in which `observable` has the dimension `alpha`.

    Only a first-passage time lacks it. For that, the dataset is reduced to its last α.
    """
    if not is_passage(dataset, observable):
        return dataset
    dataset = dataset.isel(alpha=[-1])
    expanded_variables = {
        name: variable.expand_dims("alpha").transpose(..., "alpha", "condition")
        for name, variable in dataset.data_vars.items()
        if schema.split_dataset_name(str(name))[0] == observable and "alpha" not in variable.dims
    }
    return dataset.assign(expanded_variables)


def list_observables(dataset: Dataset) -> list[str]:
    """Return the observables that have a mean, a standard error or a theory in `dataset`."""
    return schema.list_observables(map(str, dataset.data_vars))


def list_scalar_observables(dataset: Dataset) -> list[str]:
    """Return the observables of `dataset` that are a single number for each student and α."""
    dimensions = {
        schema.split_dataset_name(str(name))[0]: variable.dims
        for name, variable in dataset.data_vars.items()
    }
    return [name for name in list_observables(dataset) if dimensions[name][-1:] == ("alpha",)]


def get_central_statistic(stat: str) -> str:
    """Return the statistic for an observable on the x axis, if that on the y axis is `stat`."""
    return "median" if stat == "median" else "mean"


def get_swept_dimensions(dataset: Dataset) -> list[str]:
    """Return the dimensions of `dataset` that are swept options, or that the user has added."""
    sweep_axes = parse_spec(dataset).get("sweep", ())
    return [
        str(name) for name in dataset.dims if name in sweep_axes or name not in schema.DIMENSIONS
    ]


def get_parameter(dataset: Dataset, name: str, default: object = np.nan) -> DataArray:
    """Return the parameter `name`: its variable, or else its attribute or `default` as a scalar."""
    if name in dataset.variables:
        return dataset[name]
    return DataArray(dataset.attrs.get(name, default))


def get_dependent_parameters(dataset: Dataset) -> list[str]:
    """Return the names of the parameters that differ between points without being swept."""
    point_dimensions = {*get_swept_dimensions(dataset), "point"}
    excluded = {*schema.NON_MODEL_COLUMNS, *parse_spec(dataset).get("sweep", ())}
    return [
        str(name)
        for name, variable in dataset.data_vars.items()
        if variable.dims and set(variable.dims) <= point_dimensions and name not in excluded
    ]


def find_failed_points(dataset: Dataset) -> DataArray:
    """Return a mask of the points whose simulation has failed."""
    return get_parameter(dataset, "failed_at").notnull()


def get_actual_alpha(dataset: Dataset) -> DataArray:
    """Return examples/N, which is the requested α rounded to an integer number of examples.

    A theory without an explicit N is evaluated at the requested α itself.
    """
    is_exact = dataset.attrs.get("engine") == "theory" and "\nn = " not in dataset.attrs["spec"]
    if is_exact or "examples" not in dataset:
        return dataset.alpha
    return dataset.examples / get_parameter(dataset, "n")


def iter_indices(array: DataArray | Dataset, dimensions: list[str]) -> Iterator[dict[str, int]]:
    """Yield every combination of indices in `dimensions` of `array`, as an argument for `isel`."""
    for indices in itertools.product(*(range(array.sizes[name]) for name in dimensions)):
        yield dict(zip(dimensions, indices, strict=True))


class StatisticArrays(NamedTuple):
    """A statistic over students, its standard error and its theory, with the same dimensions.

    An array that the dataset cannot provide is NaN.
    """

    value: DataArray
    error: DataArray
    theory: DataArray


def compute_statistic(
    dataset: Dataset, observable: str, stat: str, dataset_name: object = "this dataset"
) -> StatisticArrays:
    """Return the statistic `stat` of `observable` over students, with its error and its theory.

    `stat` is "mean", "median", "var" or "bias" (mean − theory). The last two have no theory.

    Raises:
        BadInput: `observable` or `stat` is unknown, or `dataset` lacks the data for `stat`.
    """
    if observable not in list_observables(dataset):
        hint = format_suggestion(observable, list_observables(dataset))
        raise BadInput(f"{dataset_name} has no {observable!r}; {hint}")
    if stat not in STATISTIC_NAMES:
        raise BadInput(f"--stat cannot be {stat!r}; {format_suggestion(stat, STATISTIC_NAMES)}")
    dataset = mask_invalid_theory(dataset)
    stored_arrays = [dataset.get(f"{observable}_{statistic}") for statistic in schema.STATISTICS]
    all_nan = next(array for array in stored_arrays if array is not None) * np.nan
    value, error, theory = (all_nan if array is None else array for array in stored_arrays)
    if stat == "median":
        value, error = _compute_median_and_error(dataset, observable, dataset_name)
    if is_passage(dataset, observable):
        # The first-passage time of a student that has diverged is unknown rather than infinite.
        has_succeeded = ~find_failed_points(dataset)
        value, error = value.where(has_succeeded), error.where(has_succeeded)
    if stat == "bias":
        if value.isnull().all() or theory.isnull().all():
            raise BadInput(
                f"--stat bias needs both a simulation and its theory, which {dataset_name} lacks"
            )
        return StatisticArrays(value - theory, error, all_nan)
    if stat == "var":
        if value.isnull().all() or error.isnull().all():
            raise BadInput(
                f"--stat var needs several simulated students, which {dataset_name} lacks"
            )
        variance, variance_error = _compute_variance_and_error(dataset, observable, value, error)
        return StatisticArrays(variance, variance_error, all_nan)
    return StatisticArrays(value, error, theory)


def _compute_variance_and_error(
    dataset: Dataset, observable: str, mean: DataArray, sem: DataArray
) -> tuple[DataArray, DataArray]:
    """Return the variance of `observable` over students, and the standard error of that variance.

    The error depends on the kurtosis. Without per-student curves, a normal distribution is assumed.
    """
    count = get_parameter(dataset, "students")
    variance = sem**2 * count
    kurtosis: DataArray | float = _NORMAL_KURTOSIS
    if observable in dataset:
        kurtosis = ((dataset[observable] - mean) ** 4).mean("student") / variance**2
    error = variance * ((kurtosis - (count - 3) / (count - 1)).clip(0) / count) ** 0.5
    return variance, error.transpose(*variance.dims)


def _compute_median_and_error(
    dataset: Dataset, observable: str, dataset_name: object
) -> tuple[DataArray, DataArray]:
    """Return the median of `observable` over students, and its standard error."""
    if observable not in dataset:
        raise BadInput(
            f"--stat median needs the per-student dataset {observable}, which {dataset_name} lacks"
        )

    def summarize_samples(samples: Array) -> tuple[Array, Array]:
        return quantiles.compute_quantile(samples, 0.5), quantiles.estimate_median_error(samples)

    curves = dataset[observable]
    return apply_ufunc(
        summarize_samples, curves, input_core_dims=[["student"]], output_core_dims=[[], []]
    )


def format_stored_value(value: object) -> str:
    """Format a coordinate or parameter for a message. A float gets 6 significant digits."""
    return f"{value:.6g}" if isinstance(value, float) else str(value)


def matches_stored_value(stored: object, requested: object) -> bool:
    """Return whether `requested` equals `stored`, for a float to the 6 digits that psim prints."""
    return bool(
        stored == requested or (isinstance(stored, float) and f"{stored:.6g}" == f"{requested:.6g}")
    )


def find_alpha_index(
    dataset: Dataset, alpha: float | None, dataset_name: object = "this dataset"
) -> int:
    """Return the index of `alpha` among the recorded α, or the last index if it is None."""
    alphas = dataset.alpha.values
    if alpha is None:
        return len(alphas) - 1
    nearest = int(np.abs(alphas - alpha).argmin())
    if not matches_stored_value(alphas.item(nearest), alpha):
        raise BadInput(
            f"{dataset_name} has no α = {alpha:g}; the nearest is --at {alphas[nearest]:g}"
        )
    return nearest


def select_requested_values(
    option_name: str, requested: object, available_values: Sequence[_Value]
) -> list[_Value]:
    """Return those of `available_values` that `--where option_name=requested` selects.

    `requested` is a value, a sequence, or comma-separated text. The stored order is preserved.

    Raises:
        BadInput: A requested value is not available.
    """
    parse: parsing.Parser[str | float] = parsing.make_float_parser()
    if isinstance(available_values[0], str):
        parse = _parse_name
    requested_values = [
        parsing.parse_required_value(parse, item, f"--where {option_name}")
        for item in parsing.parse_list(requested, _MAX_REQUESTED_VALUES)
    ]
    matches = [
        value
        for value in available_values
        if any(matches_stored_value(value, item) for item in requested_values)
    ]
    if len(matches) < len(requested_values):
        listing = ", ".join(map(format_stored_value, available_values[:_MAX_LISTED_VALUES]))
        raise BadInput(f"--where {option_name}={requested}: there are only {listing}")
    return matches


def filter_dataset(dataset: Dataset, where: Mapping[str, object]) -> Dataset:
    """Return `dataset` restricted to the values that `where` gives for any of its dimensions."""
    for option_name, requested in where.items():
        dimension = canonicalize_name(option_name)
        if dimension not in dataset.dims:
            hint = format_suggestion(option_name, map(str, dataset.dims))
            raise BadInput(f"--where {option_name}: no such option is swept; {hint}")
        values = select_requested_values(option_name, requested, dataset[dimension].values.tolist())
        dataset = dataset.sel({dimension: values})
    return dataset


def _parse_name(value: object) -> str:
    return str(value).strip()
