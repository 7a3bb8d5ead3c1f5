"""Select the model options that a result stores, so that its spec can be run as a config."""

from collections.abc import Collection, Mapping, Sequence

from ..files import abbreviate_home
from ..formulas import Formula
from ..model.defaults import DERIVED_DEFAULTS
from ..model.model import Model
from ..model.parts import PARAMETERS
from .option_formulas import get_raw_value
from .options import FUNCTION_OPTIONS, ParsedOptions
from .parameter_tables import ParameterTables
from .scenarios import SCENARIOS

# The parameters whose defaults are computed from other parameters while a model is built.
_COMPUTED_DEFAULTS = (*DERIVED_DEFAULTS, "teacher_units", "rule")


def serialize_model_options(
    options: ParsedOptions,
    explicit_names: Collection[str],
    tables: ParameterTables,
    models: Sequence[Model],
    omitted_names: Collection[str],
) -> dict[str, object]:
    """Return the explicit model options and the defaults worth recording, as TOML values.

    Formulas in n are stored unevaluated, and functions by their names.

    Args:
        options: the parsed options.
        explicit_names: the parameters that the user set, swept or scheduled.
        tables: the parsed tables, of which `set` and `schedule` are serialised here.
        models: the model at each point of the sweep.
        omitted_names: the parameters to leave out, because they have no single value.
    """
    scenario_defaults = SCENARIOS[options["scenario"]].defaults
    model = models[0]
    serialized: dict[str, object] = {}
    for name, parameter in PARAMETERS.items():
        is_explicit = name in explicit_names
        if name in omitted_names:
            continue
        if not is_explicit and not _is_default_recorded(name, scenario_defaults, models):
            continue
        is_set_by_model = (
            name in FUNCTION_OPTIONS
            or (name in _COMPUTED_DEFAULTS and not is_explicit)
            or (name == "eta" and all(point.has_labelled_inputs for point in models))
        )
        if is_set_by_model:
            serialized[name] = model.values[name]
        else:
            default = scenario_defaults.get(name, parameter.default)
            serialized[name] = get_raw_value(options.get(name, default))
    if "cluster" in serialized and not isinstance(clusters := options["cluster"], Formula):
        serialized["cluster"] = [cluster._asdict() for cluster in clusters]
    if model.data:
        serialized["data"] = abbreviate_home(str(model.data.source))
        serialized["data_hash"] = model.data.content_hash

    schedules = _restore_formulas(tables.schedules, options.get("schedule", {}))
    set_values = _restore_formulas(tables.set_values, options.get("set", {}))
    if "lam" in schedules:
        serialized["lam_schedule"] = schedules.pop("lam")
    if set_values:
        serialized["set"] = set_values
    if schedules:
        serialized["schedule"] = schedules
    return serialized


def _is_default_recorded(
    name: str, scenario_defaults: Collection[str], models: Sequence[Model]
) -> bool:
    """Return whether a result stores the parameter `name` although the user did not set it.

    It stores the parameters that are always reported, the scenario's defaults and nonzero derived
    defaults, unless another option supersedes them or they differ between the `models`.
    """
    model = models[0]
    if model.parameters.cluster and name in ("rho", "eta", "clusters"):
        return False
    if model.data and name in ("n", "inputs"):
        return False
    # A rule may override the scenario's q0 and r0, so a replay must derive them again.
    is_scenario_default = name in scenario_defaults and name not in ("q0", "r0")
    is_recorded = PARAMETERS[name].is_always_reported or is_scenario_default
    if name not in _COMPUTED_DEFAULTS:
        return is_recorded
    is_nonzero_derived = name in DERIVED_DEFAULTS and bool(model.values[name])
    is_constant = len({point.values[name] for point in models}) == 1
    return is_constant and (is_recorded or is_nonzero_derived)


def _restore_formulas(
    evaluated: Mapping[str, object], unevaluated: Mapping[str, object]
) -> dict[str, object]:
    """Return a table's `evaluated` entries, with the raw value of each one that is a Formula."""
    return {**evaluated} | {
        name: value.raw_value for name, value in unevaluated.items() if isinstance(value, Formula)
    }
