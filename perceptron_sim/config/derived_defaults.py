"""The derived defaults of a sweep's points.

A derived default follows from the rest of the model, as the default rate does from N, the number
of units and the momentum. Left to vary along a numeric axis, it would be a second, unrequested
sweep. So all points that differ only in numbers share the most conservative value among them.
Points that differ in a name (rule, teacher, activation) keep their separate defaults.
"""

import math
from collections import defaultdict
from collections.abc import Collection, Mapping, Sequence

from ..errors import BadInput
from ..model.defaults import DERIVED_DEFAULTS, INITIAL_CONDITION_NAMES
from ..model.model import Model

DerivedDefaults = dict[str, float]  # by parameter name


def get_conservative_defaults(
    models: Sequence[Model], explicit_names: Collection[str]
) -> DerivedDefaults:
    """Return derived defaults with which all `models` learn, for the parameters not set explicitly.

    Rates take their minimum. The initial conditions are those of the model with the largest
    initial overlap r0, and among those the largest q0.
    """
    defaults = {
        name: min(model.get_numeric_value(name) for model in models)
        for name in DERIVED_DEFAULTS
        if name not in explicit_names
    }
    if "q0" in explicit_names:  # r0 then varies only where it has no meaning, at q0 = 0
        return defaults
    names = [name for name in INITIAL_CONDITION_NAMES if name not in explicit_names]
    initial_values = max([model.get_numeric_value(name) for name in names] for model in models)
    return defaults | dict(zip(names, initial_values, strict=True))


def get_sweep_defaults(
    models: Sequence[Model], explicit_names: Collection[str]
) -> list[DerivedDefaults]:
    """Return the derived defaults of each point, given its model with its separate defaults."""
    keys = [(model.rule, model.teacher, model.activation) for model in models]
    groups = defaultdict(list)
    for key, model in zip(keys, models, strict=True):
        groups[key].append(model)
    by_group = {
        key: get_conservative_defaults(group, explicit_names) for key, group in groups.items()
    }
    return [by_group[key] for key in keys]


def apply_point_defaults(
    point_defaults: Mapping[str, Sequence[float]],
    models: Sequence[Model],
    sweep_defaults: Sequence[DerivedDefaults],
) -> list[DerivedDefaults]:
    """Replace derived defaults by the values of the option `point_defaults`.

    Args:
        point_defaults: for each name, a value for each point. NaN selects the default that the
            point's model has by itself.
        models: each point's model, with its separate defaults.
        sweep_defaults: the result of `get_sweep_defaults`.
    """
    defaults = [dict(entry) for entry in sweep_defaults]
    for name, column in point_defaults.items():
        if len(column) != len(models):
            raise BadInput(
                f"point_defaults has {len(column)} values of {name}, expected one for each of the "
                f"{len(models)} points; remove point_defaults to derive them again"
            )
        for entry, model, value in zip(defaults, models, column, strict=True):
            # A rule's parameter may have an unused option's name, and a rule may fix its own q0.
            belongs_to_rule = name in (*model.rule.parameter_defaults, *model.rule.traits.state)
            belongs_to_rule |= name == "q0" and model.rule.traits.q0 is not None
            if name in entry and not belongs_to_rule:
                entry[name] = model.get_numeric_value(name) if math.isnan(value) else value
    return defaults


def serialize_defaults(
    models: Sequence[Model],
    separate_models: Sequence[Model],
    sweep_defaults: Sequence[DerivedDefaults],
) -> dict[str, object]:
    """Return the options with which a config, or any slice of it, gives `models` their defaults.

    A default that all points share becomes a plain option, and any other goes to `point_defaults`.
    q0 and r0 go together, since setting one changes how the other is derived.

    Args:
        models: each point's final model.
        separate_models: each point's model with the defaults that it derives by itself.
        sweep_defaults: the result of `get_sweep_defaults`. Values that equal these are omitted.
    """
    options: dict[str, object] = {}
    point_defaults: dict[str, list[float]] = {}
    for group in (*([name] for name in DERIVED_DEFAULTS), INITIAL_CONDITION_NAMES):
        names = [name for name in group if name in sweep_defaults[0]]
        rows = [tuple(model.get_numeric_value(name) for name in names) for model in models]
        separate_rows = [
            tuple(model.get_numeric_value(name) for name in names) for model in separate_models
        ]
        sweep_rows = [tuple(defaults[name] for name in names) for defaults in sweep_defaults]
        if len({*rows}) == 1 and rows != separate_rows:
            options |= zip(names, rows[0], strict=True)
        elif rows != sweep_rows:
            point_defaults |= {
                name: [model.get_numeric_value(name) for model in models] for name in names
            }
    if point_defaults:
        options["point_defaults"] = point_defaults
    return options
