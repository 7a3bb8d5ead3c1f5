"""Resolve parsed options to a `Configuration`, in which every point's model is built and valid."""

import logging
from collections.abc import Collection, Sequence
from contextlib import suppress
from functools import partial
from itertools import product
from pathlib import Path
from typing import TYPE_CHECKING, cast

from .. import limits
from ..data.source import IN_MEMORY_SOURCE_NAME, TableOptions
from ..engines import selection
from ..errors import BadInput
from ..model.activation import Activation
from ..model.defaults import DERIVED_DEFAULTS
from ..model.model import Model
from ..model.parts import PARAMETERS
from ..model.rule import Rule
from . import validation
from .alpha_grid import compute_recorded_alphas
from .configuration import THEORY_ENGINE, Configuration
from .derived_defaults import apply_point_defaults, get_sweep_defaults, serialize_defaults
from .model_factory import ModelFactory, get_n_values, resolve_rules
from .options import ParsedOptions, get_option
from .serialization import serialize_model_options

if TYPE_CHECKING:
    from ..data.examples import PreparedData

log = logging.getLogger(__name__)

_COLUMN_DETECTION_RELEASE = 4  # the first release that assigns a table's columns by their names


def resolve_configuration(options: ParsedOptions, *, theory_only: bool = False) -> Configuration:
    """Return the configuration that `options` describe, or raise BadInput if they are invalid.

    With `theory_only`, the options that concern only the simulation are ignored.
    """
    rules = resolve_rules(options)
    data = _load_validated_data(options)
    factory = ModelFactory(options, rules, get_n_values(options, data, theory_only)[0])
    tables = factory.tables
    validation.validate_sweep_size(tables)
    varied_values = _get_varied_values(factory)
    explicit_values = {
        name: [factory.fixed_values[name]] for name in PARAMETERS.keys() & options
    } | varied_values
    models, default_options = _build_models(factory, options, explicit_values, data, theory_only)
    validation.validate_explicit_options(options["scenario"], explicit_values, models)
    no_learning_reasons = [model.rule.traits.get_no_learning_reason(model) for model in models]
    if all(no_learning_reasons):
        raise BadInput(no_learning_reasons[0])

    exact_alphas = theory_only and "n" not in explicit_values and not models[0].has_spectrum
    omitted_names = {*varied_values, "n"} if exact_alphas else {*varied_values}
    model_options = serialize_model_options(options, explicit_values, tables, models, omitted_names)
    sizes = {(model.parameters.n, model.parameters.batch) for model in models}
    simulation_options: ParsedOptions = {} if theory_only else options
    configuration = Configuration(
        scenario=options["scenario"],
        serialized_options=model_options | default_options,
        derived_names=tuple(name for name in DERIVED_DEFAULTS if name not in explicit_values),
        sweep_axes={name: _serialize_axis(values) for name, values in factory.sweep.items()},
        models=models,
        alphas=compute_recorded_alphas(options, () if exact_alphas else sizes),
        exact_alphas=exact_alphas,
        engine=THEORY_ENGINE if theory_only else _select_engine(options, models),
        student_count=0 if theory_only else _get_student_count(options, models),
        seed=simulation_options.get("seed"),
        shard=simulation_options.get("shard"),
        means_only=get_option(simulation_options, "means_only"),
        save_weights=get_option(simulation_options, "save_weights"),
        no_theory=get_option(simulation_options, "no_theory"),
        no_skip=get_option(simulation_options, "no_skip"),
        conditions=options.get("passage", ()),
        stop=get_option(simulation_options, "stop"),
    )
    _validate_run_size(configuration)
    validation.validate_recorded_outputs(configuration, tables.rule_parameter_names)
    if "stored_release" in options:
        for correction in configuration.corrections:
            if options["stored_release"] < correction.release:
                _warn_of_correction(options, correction.description)
    return configuration


def _get_varied_values(factory: ModelFactory) -> dict[str, list[object]]:
    """Return all values of each swept or scheduled option. Parameters of rules are excluded."""
    values_by_name = dict(factory.sweep)
    for name, schedule in factory.tables.schedules.items():
        values_by_name[name] = [value for _, value in schedule]
    return {
        name: values
        for name, values in values_by_name.items()
        if name not in factory.tables.rule_parameter_names
    }


def _serialize_axis(values: Sequence[object]) -> list[float | str]:
    """Return the values of a sweep axis, with each rule or activation replaced by its name."""
    return [
        value.name if isinstance(value, Rule | Activation) else cast("float | str", value)
        for value in values
    ]


def _build_models(
    factory: ModelFactory,
    options: ParsedOptions,
    explicit_names: Collection[str],
    data: "PreparedData | None",
    theory_only: bool,
) -> tuple[list[Model], dict[str, object]]:
    """Return each point's model, and the options that record their derived defaults in a result.

    Each model is first built with its separate derived defaults. It is built again if the sweep or
    the option `point_defaults` assigns it different ones; see derived_defaults.py.
    """
    build_model = partial(
        factory.build_point_model, explicit_names=explicit_names, data=data, theory_only=theory_only
    )
    sweep = factory.sweep
    points = [dict(zip(sweep, values, strict=True)) for values in product(*sweep.values())]
    separate_models = [build_model(point) for point in points]
    sweep_defaults = get_sweep_defaults(separate_models, explicit_names)
    point_defaults = sweep_defaults
    has_new_data = data and options.get("stored_data_hash") not in (None, data.content_hash)
    if "point_defaults" in options and not has_new_data:
        point_defaults = apply_point_defaults(
            options["point_defaults"], separate_models, sweep_defaults
        )
    models = [
        model if defaults.items() <= model.values.items() else build_model(point, defaults)
        for point, model, defaults in zip(points, separate_models, point_defaults, strict=True)
    ]
    return models, serialize_defaults(models, separate_models, sweep_defaults)


def _get_student_count(options: ParsedOptions, models: Sequence[Model]) -> int:
    """Return the option `students`. Its default is 1 if all students would be identical."""
    if "students" not in options and all(model.is_deterministic for model in models):
        return 1
    return get_option(options, "students")


def _warn_of_correction(options: ParsedOptions, description: str) -> None:
    """Warn that a replay will not reproduce the stored result, for the reason `description`."""
    log.warning(
        "the numbers will differ from those in %s, which psim %d wrote: %s",
        options["config"],
        options["stored_release"],
        description,
    )


def load_data(options: ParsedOptions) -> "PreparedData":
    """Read and preprocess the examples of the option `data`, unless they are already loaded."""
    from ..data.examples import PreparedData, read_data

    source = options["data"]
    if isinstance(source, PreparedData):
        return source
    if isinstance(source, Path) and str(source) == IN_MEMORY_SOURCE_NAME:
        raise BadInput("this configuration learnt from arrays in Python; give them again, as data=")
    return read_data(
        source,
        options.get("raw_inputs", False),
        options.get("standardize", False),
        TableOptions(
            options.get("label_column"), options.get("ignore_columns"), options.get("header")
        ),
    )


def _load_validated_data(options: ParsedOptions) -> "PreparedData | None":
    """Load the option `data`, if it is set, and check it against `data_hash` and the scenario."""
    if "data" not in options:
        return None
    data = load_data(options)
    if options.get("data_hash", data.content_hash) != data.content_hash:
        if not _was_misread(options):
            raise BadInput(
                f"{data.source} has changed since this configuration was stored, or is parsed "
                "differently; restore it, or name it with --data to use its current content"
            )
        _warn_of_correction(options, f"it misread {data.source}. {' '.join(data.notes)}")
    has_explicit_teacher = "teacher" in options or "teacher" in options.get("sweep", {})
    if data.train.y is not None and options["scenario"] != "data" and not has_explicit_teacher:
        raise BadInput(
            f"{data.source} has labels, which {options['scenario']} would replace with its "
            "teacher's; use psim data to learn them, or name a --teacher"
        )
    return data


def _was_misread(options: ParsedOptions) -> bool:
    """Return whether a replayed result's table is unchanged, but its columns had the wrong roles.

    Before release 4, the last column was the label and all others but pandas' index were inputs,
    whatever their names, and the header was detected by other rules. This function tries each such
    reading of the table, and looks for the stored `data_hash`.
    """
    if options.get("stored_release", _COLUMN_DETECTION_RELEASE) >= _COLUMN_DETECTION_RELEASE:
        return False
    for ignored, header in product((("none",), ("none", "Unnamed: 0")), (None, False, True)):
        legacy_options: ParsedOptions = {"label_column": "-1", "ignore_columns": ignored}
        if header is not None:
            legacy_options["header"] = header
        with suppress(BadInput):
            if load_data(legacy_options | options).content_hash == options["data_hash"]:
                return True
    return False


def _select_engine(options: ParsedOptions, models: list[Model]) -> str:
    """Return "overlaps" or "weights". The option `auto` prefers "overlaps" if it is supported.

    Raises:
        BadInput: if an explicitly requested engine does not support all `models`.
    """
    requested = get_option(options, "engine")
    engine = "overlaps" if requested == "auto" else requested
    reasons = (selection.get_unsupported_reason(engine, model) for model in models)
    unsupported_reason = next(filter(None, reasons), None)
    if not unsupported_reason and engine == "overlaps" and get_option(options, "save_weights"):
        unsupported_reason = "the overlap engine has no weights to save; use --engine weights"
    if unsupported_reason and requested != "auto":
        raise BadInput(unsupported_reason)
    return "weights" if unsupported_reason else engine


def _validate_run_size(configuration: Configuration) -> None:
    """Raise BadInput if the run has too many updates, or cannot be sharded as requested."""
    alpha_max = configuration.alphas[-1]
    example_count = sum(model.count_examples_at(alpha_max) for model in configuration.models)
    update_count = example_count * configuration.student_count
    if update_count > limits.MAX_UPDATES:
        raise BadInput(
            f"this is {update_count:.1e} updates, and the limit is {limits.MAX_UPDATES:.0e}; "
            "lower --n, --alpha-max or --students"
        )
    if configuration.shard:
        if configuration.seed is None:
            raise BadInput("--shard needs a --seed, the same for all shards")
        validate_shard_count(configuration, configuration.shard[1])


def validate_shard_count(configuration: Configuration, shard_count: int) -> None:
    """Raise BadInput if some of `shard_count` shards would have no student."""
    total_student_count = configuration.student_count * len(configuration.models)
    if shard_count > total_student_count:
        raise BadInput(
            f"{total_student_count} students in all cannot make {shard_count} shards; use fewer"
        )
