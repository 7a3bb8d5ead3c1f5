"""Extract the curves of a plot from datasets, filter them, and find the options that vary."""

import logging
from collections import defaultdict
from collections.abc import Collection, Iterator, Mapping, Sequence
from typing import Any, NamedTuple

import numpy as np
from xarray import DataArray, Dataset

from ..analysis import selection
from ..arrays import Array
from ..config.options import FORMULA_OPTIONS, OPTIONS, canonicalize_name
from ..errors import BadInput, format_suggestion
from ..formulas import depends_on_n
from ..model.defaults import INITIAL_CONDITION_NAMES
from ..parsing import is_user_function_name
from ..results import schema
from ..theory.closed_forms import Asymptote, find_asymptote

log = logging.getLogger(__name__)

# Numbers and strings by name, untyped as xarray returns a dataset's attributes and elements.
StoredValues = dict[str, Any]

# If a parameter exceeds its threshold, the theory may depend on N, so its label omits N → ∞.
_FINITE_N_THRESHOLDS = {"spectrum": 0, "batch": 1, "momentum": 0}


class PlotOptions(NamedTuple):
    """The options of `psim plot`, as `options.parse_plot_options` returns them."""

    y: str = "eps_g"  # one observable, or several separated by commas
    stat: str = "mean"
    kind: str = "auto"
    against: str | None = None
    at: float | None = None
    where: Mapping[str, object] = {}
    xscale: str | None = None
    yscale: str | None = None
    no_theory: bool = False
    title: str | None = None
    label: Sequence[str] = ()
    xlim: tuple[float, float] | None = None
    ylim: tuple[float, float] | None = None
    size: tuple[float, float] | None = None
    fit: bool = False
    law: str = "power"  # a key of FIT_MODELS
    align: bool = False
    line_style: Mapping[str, Any] = {}  # matplotlib properties of the lines and markers
    # User-defined rules and activations by name, which are needed to recompute their theory.
    functions: Mapping[str, object] = {}
    # Set by `plot_datasets` to the result of `find_dependent_parameters`.
    dependent_parameters: Sequence[str] = ()


class Curve(NamedTuple):
    """One observable over α, for one sweep point and one unit or pair of units.

    The arrays have one element per recorded α. Missing values are NaN.
    """

    options: StoredValues  # the explicit options of the sweep point, and "engine" and "file"
    y: str  # the name of the observable
    unit_indices: tuple[int, ...]
    alpha: Array  # the requested α
    x: Array  # the actual α: the number of examples divided by N
    mean: Array  # the statistic that --stat selects
    sem: Array  # its standard error
    theory: Array
    asymptote: Asymptote | None
    source: Dataset
    source_indices: dict[str, int]  # the indexer that selects this curve from `source`
    swept_values: StoredValues
    theory_holds_until: float  # the α beyond which the theory is drawn faintly or omitted
    theory_label: str
    parameters: dict[str, object]  # all model parameters, explicit or derived

    def crop_alpha_range(self, low: float, high: float) -> "Curve":
        """Return the segment from α = `low` to `high`, with one more value beyond each end."""
        start = max(self.x.searchsorted(low, "right") - 1, 0)
        segment = slice(start, self.x.searchsorted(high) + 1)
        array_fields = ("alpha", "x", "mean", "sem", "theory")
        return self._replace(**{name: getattr(self, name)[segment] for name in array_fields})

    def replace_observable(self, name: str, stat: str) -> "Curve":
        """Return the curve of the scalar observable `name` for the same sweep point or student."""
        mean, sem, theory = selection.compute_statistic(self.source, name, stat)
        mean = self.source[name] if "student" in self.source_indices else mean
        values = [
            array.isel(self.source_indices, missing_dims="ignore").values
            for array in (mean, sem, theory)
        ]
        return self._replace(
            y=name, unit_indices=(), mean=values[0], sem=values[1], theory=values[2]
        )

    @property
    def valid_theory(self) -> Array:
        """The theory, with NaN beyond `theory_holds_until`."""
        return np.where(self.alpha > self.theory_holds_until, np.nan, self.theory)

    @property
    def component_key(self) -> tuple[str | int, ...]:
        """The observable and the unit indices, which identify a curve within its sweep point."""
        return self.y, *self.unit_indices


class _DatasetPoint(NamedTuple):
    """One sweep point of a dataset."""

    indices: dict[str, int]  # in each swept dimension
    values: StoredValues  # all attributes and scalar variables that apply to the point
    options: StoredValues  # see `Curve.options`
    swept_values: StoredValues


def extract_curves(dataset: Dataset, dataset_name: str, plot_options: PlotOptions) -> list[Curve]:
    """Return a curve of `plot_options.y` for each sweep point and each unit or pair of units."""
    y, stat = plot_options.y, plot_options.stat
    dataset = selection.ensure_alpha_dimension(selection.normalize_dataset(dataset), y)
    statistic, error, theory = selection.compute_statistic(dataset, y, stat, dataset_name)
    is_central = stat == selection.get_central_statistic(stat)
    is_passage = selection.is_passage(dataset, y)
    if is_passage:
        _warn_if_infinite(statistic, stat, dataset_name)
    elif is_central and f"{y}_theory" in dataset:
        theory = dataset[f"{y}_theory"]  # This includes the values beyond `theory_holds_until`.
    if plot_options.no_theory:
        theory = theory * np.nan
    has_asymptote = y == "eps_g" and is_central and not plot_options.no_theory

    # The swept dimensions precede "alpha", and the unit dimensions follow it.
    dimensions, alpha_axis = [*map(str, statistic.dims)], statistic.dims.index("alpha")
    grid = statistic.isel(dict.fromkeys(dimensions[alpha_axis:], 0), drop=True)
    actual_alpha = selection.get_actual_alpha(dataset).broadcast_like(grid)
    x = actual_alpha.transpose(*grid.dims, "alpha").values
    arrays = [array.transpose(*dimensions).values for array in (statistic, error, theory)]
    curves = []
    for point in _iter_points(dataset, grid, dataset_name):
        index = tuple(point.indices.values())
        asymptote = find_asymptote(point.values) if has_asymptote else None
        max_valid_alpha = np.inf if is_passage else point.values.get("theory_holds_until", np.inf)
        for units in selection.iter_indices(statistic, dimensions[alpha_axis + 1 :]):
            mean, sem, theory_values = (array[index][:, *units.values()] for array in arrays)
            unit_labels = tuple(int(dataset[dimension][k]) for dimension, k in units.items())
            is_empty = np.isnan([mean, theory_values]).all()
            if is_empty or _is_symmetric_duplicate(dataset, units, unit_labels):
                continue
            curve = Curve(
                options=point.options,
                y=y,
                unit_indices=unit_labels,
                alpha=dataset.alpha.values,
                x=x[index],
                mean=mean,
                sem=sem,
                theory=theory_values,
                asymptote=asymptote,
                source=dataset,
                source_indices=point.indices | units,
                swept_values=point.swept_values,
                theory_holds_until=max_valid_alpha,
                theory_label=_get_theory_label(point.values),
                parameters=_get_model_parameters(point.values),
            )
            curves.append(curve)
    if not curves:
        raise BadInput(f"{dataset_name} has no values of {y} to draw")
    return curves


def _warn_if_infinite(passage_times: DataArray, stat: str, dataset_name: str) -> None:
    """Warn if the statistic `stat` of the first-passage times is infinite at any sweep point."""
    if point_count := int(np.isinf(passage_times).sum()):
        hint = "see --stat median" if stat == "mean" else "run to a larger α"
        log.warning(
            "in %s, too few students have met the condition at %d points; %s",
            dataset_name,
            point_count,
            hint,
        )


def _get_theory_label(point_values: StoredValues) -> str:
    """Return the legend label of a sweep point's theory, with N → ∞ unless it may depend on N."""
    is_finite_n = any(
        point_values.get(name, 0) > threshold for name, threshold in _FINITE_N_THRESHOLDS.items()
    )
    return "theory" if is_finite_n else r"theory, $N\to\infty$"


def _get_model_parameters(point_values: Mapping[str, object]) -> dict[str, object]:
    """Return the model parameters in `point_values`, without any `assume_X` that equals `X`."""
    return {
        name: value
        for name, value in point_values.items()
        if name not in (*schema.NON_MODEL_COLUMNS, *schema.DIMENSIONS)
        and not (name.startswith("assume_") and value == point_values.get(name[len("assume_") :]))
    }


def _iter_points(dataset: Dataset, grid: DataArray, dataset_name: str) -> Iterator[_DatasetPoint]:
    """Yield each sweep point of `dataset`, whose swept dimensions are those of `grid`."""
    spec, dimensions = selection.parse_spec(dataset), [*map(str, grid.dims)]
    columns = {
        str(name): variable.broadcast_like(grid).transpose(*dimensions).values
        for name, variable in (*dataset.data_vars.items(), *dataset.coords.items())
        if {*variable.dims} <= {*dimensions}
    }
    excluded_names = {*schema.METADATA_ATTRIBUTES, *schema.NON_MODEL_COLUMNS}
    constants = {name: value for name, value in dataset.attrs.items() if name not in excluded_names}
    explicit_names = {*spec, *spec.get("set", ()), *spec.get("sweep", ())}
    explicit_names |= {f"{name}_schedule" for name in spec.get("schedule", ())}
    if "students" not in spec:  # The dataset has only a theory.
        explicit_names.discard("inputs")
    # An option with a formula in n is represented by its text, so that it does not count as varied.
    formulas = _find_formulas(spec)
    provenance = {"engine": dataset.attrs["engine"], "file": dataset_name}
    for indices in selection.iter_indices(grid, dimensions):
        index = tuple(indices.values())
        values = constants | {name: column.item(index) for name, column in columns.items()}
        # NaN, which is unequal to itself, and "" mark a value that does not apply to the point.
        values = {name: value for name, value in values.items() if value == value and value != ""}
        swept_values = {name: columns[name].item(index) for name in spec.get("sweep", ())}
        options = {name: value for name, value in values.items() if name in explicit_names}
        options |= formulas | swept_values | provenance
        yield _DatasetPoint(indices, values, options, swept_values)


def _find_formulas(spec: StoredValues) -> dict[str, str]:
    """Return the text of each option in `spec` that is a formula in n, by its name in a dataset."""
    options = {name: value for name, value in spec.items() if name in FORMULA_OPTIONS}
    options |= spec.get("set", {})
    options |= {f"{name}_schedule": value for name, value in spec.get("schedule", {}).items()}
    return {name: str(value) for name, value in options.items() if depends_on_n(value)}


def _is_symmetric_duplicate(
    dataset: Dataset, units: dict[str, int], unit_labels: tuple[int, ...]
) -> bool:
    """Return whether `units` selects an overlap Q_lk with l > k whose equal Q_kl is drawn."""
    is_student_pair = "other_unit" in units and len(units) > 1
    return is_student_pair and unit_labels[0] > unit_labels[-1] and unit_labels[-1] in dataset.unit


def filter_curves(curves: list[Curve], plot_options: PlotOptions) -> list[Curve]:
    """Return the curves that match every `--where NAME=VALUES` in `plot_options`."""
    for option_name, requested in plot_options.where.items():
        name = canonicalize_name(option_name)
        unit_dimensions = curves[0].source_indices.keys() - curves[0].swept_values
        if name == "student":
            curves = extract_student_curves(curves, requested)
        elif name in schema.DIMENSIONS and name in unit_dimensions:
            available = curves[0].source[name].values.tolist()
            selected = selection.select_requested_values(option_name, requested, available)
            curves = [
                curve
                for curve in curves
                if curve.source[name][curve.source_indices[name]] in selected
            ]
        else:
            distinct_values = dict.fromkeys(curve.options.get(name) for curve in curves)
            available = [value for value in distinct_values if value is not None]
            if not available:
                hint = format_suggestion(option_name, find_varied_options(curves))
                raise BadInput(f"--where {option_name}: no such option; {hint}")
            selected = selection.select_requested_values(option_name, requested, available)
            curves = [curve for curve in curves if curve.options.get(name) in selected]
    return curves


def extract_student_curves(curves: list[Curve], requested_students: object) -> list[Curve]:
    """Return, for each of `curves`, one curve per student that `--where student=…` selects."""
    student_curves = []
    for curve in curves:
        if curve.y not in curve.source:
            raise BadInput(f"{curve.options['file']} has no per-student values of {curve.y}")
        students = curve.source.student.values.tolist()
        per_student = curve.source[curve.y].isel(curve.source_indices)
        for student in selection.select_requested_values("student", requested_students, students):
            student_curve = curve._replace(
                options=curve.options | {"student": student},
                mean=per_student.sel(student=student).values,
                sem=curve.sem * np.nan,
                source_indices=curve.source_indices | {"student": students.index(student)},
            )
            student_curves.append(student_curve)
    return student_curves


def find_varied_options(curves: list[Curve]) -> dict[str, set[str]]:
    """Return each option in which `curves` differ, with the `repr` of its distinct values.

    "engine" and "file" are included only if the other options do not identify every curve.
    """
    names = dict.fromkeys(name for curve in curves for name in curve.options)
    values = {name: {repr(curve.options.get(name)) for curve in curves} for name in names}
    # A theory-only dataset lacks these options, which does not make it a different model.
    for name in {"n", "inputs"} & values.keys():
        values[name].discard("None")
    fallback_names = ("engine", "file")
    varied_options = {
        name: values[name] for name in names if len(values[name]) > 1 and name not in fallback_names
    }
    for name in fallback_names:
        curve_keys = {
            repr([curve.component_key, *map(curve.options.get, varied_options)]) for curve in curves
        }
        if len(curve_keys) < len(curves) and len(values.get(name, ())) > 1:
            varied_options[name] = values[name]
    return varied_options


def find_dependent_parameters(curves: Sequence[Curve], varied_names: Collection[str]) -> list[str]:
    """Return the parameters that differ between `curves` but are not in `varied_names`.

    They depend on the varied options, through a formula or as a derived default.
    """
    distinct_values = defaultdict(set)
    for curve in curves:
        for name, value in curve.parameters.items():
            if (
                name in curve.source.variables
                or name in INITIAL_CONDITION_NAMES
                or name in curve.options
            ):
                distinct_values[name].add(value)
    return [
        name
        for name, values in distinct_values.items()
        if len(values) > 1 and name not in varied_names
    ]


def get_distinguishing_options(curve: Curve, names: Sequence[str]) -> StoredValues:
    """Return the values of the options `names` that identify `curve` in a legend.

    Parameters of user-defined rules are omitted if the rule of `curve` is built in.
    """
    if not is_user_function_name(curve.options.get("rule", "")):
        built_in_names = (*OPTIONS, "file", "student")
        names = [name for name in names if name.removesuffix("_schedule") in built_in_names]
    return {name: curve.options[name] for name in names if name in curve.options}
