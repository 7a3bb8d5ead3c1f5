"""The description of a configuration that is printed before it runs."""

from collections import defaultdict
from collections.abc import Iterator, Mapping

from ...config.configuration import THEORY_ENGINE, Configuration
from ...data.examples import HOLDOUT_FRACTION
from ...execution import provenance
from ...model.model import BASELINE_VALUES, Model
from ...theory.solver import get_unsupported_reason
from .text import (
    MAX_SWEEP_ROWS,
    format_assignments,
    format_cell,
    format_sweep_lines,
    format_values,
)

_ALWAYS_DISPLAYED_PARAMETERS = ("q0", "inputs", "n", "rate")
# These define the papers' models, so they are always displayed for a student with activation sign.
_SIGN_ACTIVATION_PARAMETERS = ("lam", "omega", "rho", "eta", "adapt_rate")
_REMARK_SAMPLE_SIZE = 50  # roughly how many models of a large sweep are examined for remarks


def format_configuration(configuration: Configuration) -> str:
    """Return the lines that describe the model with its defaults, the sweep and the sampling."""
    hidden_names = {*configuration.sweep_axes}
    if configuration.exact_alphas:
        hidden_names |= {"n", "inputs"}
    distinct_values = _collect_distinct_values(configuration)
    constants = {name: values[0] for name, values in distinct_values.items() if len(values) == 1}
    displayed = {
        name: value
        # The rule is moved to the front.
        for name, value in ({"rule": None} | select_displayed_parameters(constants)).items()
        if name not in hidden_names and value is not None
    }
    lines = [f"{configuration.scenario}: {format_assignments(displayed)}"]
    lines += format_sweep_lines(configuration.sweep_axes)
    lines += [
        f"{name} differs between points: {format_values(values)}"
        for name, values in distinct_values.items()
        if len(values) > 1 and name not in hidden_names
    ]
    lines += _iter_sampling_lines(configuration)
    lines += _iter_data_file_lines(configuration.models[-1])
    lines += _iter_remark_lines(configuration)
    return "\n".join(lines)


def select_displayed_parameters(parameters: Mapping[str, object]) -> dict[str, object]:
    """Return those of `parameters` that are always displayed or differ from their baseline."""
    always_displayed = {*_ALWAYS_DISPLAYED_PARAMETERS}
    if parameters.get("activation") == "sign":
        always_displayed |= {*_SIGN_ACTIVATION_PARAMETERS}
    displayed = {
        name: value
        for name, value in parameters.items()
        if name in always_displayed or value != BASELINE_VALUES.get(name)
    }
    if not parameters.get("rho"):
        displayed.pop("eta", None)  # it has no meaning without clusters
    return displayed


def _collect_distinct_values(configuration: Configuration) -> dict[str, list[object]]:
    """Return the distinct serialised values of each parameter, in the order of the sweep's points.

    Serialising every model of a large sweep is slow, so only a sample is used. It includes one
    model for each value of a parameter that varies without being swept.
    """
    models = configuration.models
    sample = {group[0] for group in configuration.model_groups}
    for name in models[0].values.keys() - configuration.sweep_axes.keys():
        first_value = models[0].values[name]
        if any(model.values.get(name) != first_value for model in models):
            sample.update({repr(model.values.get(name)): model for model in models}.values())
    sample.update(models[:: max(1, len(models) // MAX_SWEEP_ROWS)], models[-1:])
    ordered_sets: dict[str, dict[object, None]] = defaultdict(dict)
    for model in models:
        if model in sample:
            for name, value in provenance.serialize_parameters(model).items():
                ordered_sets[name][value] = None
    return {name: [*values] for name, values in ordered_sets.items()}


def _iter_sampling_lines(configuration: Configuration) -> Iterator[str]:
    """Yield the engine, the length of training, and for a simulation its students and seed."""
    is_simulation = configuration.engine != THEORY_ENGINE
    settings: dict[str, object] = {
        "engine": configuration.engine,
        "alpha_max": configuration.alphas[-1],
    }
    if is_simulation:
        settings |= {"students": configuration.student_count, "seed": configuration.seed}
    if configuration.shard:
        settings["shard"] = "{}/{}".format(*configuration.shard)
    yield format_assignments(settings)
    if configuration.sweep_axes and is_simulation:
        yield "The points of a sweep share random numbers, so their errors are correlated."


def _iter_data_file_lines(model: Model) -> Iterator[str]:
    """Yield how the model's data file, if it has one, was read, split and labelled."""
    if not (data := model.data):
        return
    yield from data.notes
    if data.uses_holdout:
        yield f"The file has no test set, so {HOLDOUT_FRACTION:.0%} of its examples are held out."
    sizes = f"{len(data.train.x):,} examples train and {len(data.test.x):,} test"
    if not model.has_labelled_inputs or data.train.y is None:
        yield f"{sizes}, with a teacher's labels."
    elif model.student.name != "real":
        yield f"{sizes}, of the classes {', '.join(map(format_cell, data.classes or ()))}."
    else:
        yield f"{sizes}, with real targets."


def _iter_remark_lines(configuration: Configuration) -> Iterator[str]:
    """Yield the first reason why there is no theory, and at most one remark for each rule."""
    models = configuration.models
    sample = models[:: max(1, len(models) // _REMARK_SAMPLE_SIZE)]
    if not configuration.no_theory:
        reason = next(filter(None, map(get_unsupported_reason, sample)), None)
        if reason:
            yield f"{reason[0].upper()}{reason[1:]}."
    remark_by_rule = {
        model.rule: remark for model in sample if (remark := model.rule.traits.get_remark(model))
    }
    yield from remark_by_rule.values()
