"""The metadata of a result: its model parameters, source code, command line and versions."""

import json
import platform
from functools import cache
from typing import cast

from .. import __version__
from ..config.code_hash import hash_function
from ..config.configuration import Configuration
from ..config.parameter_tables import has_name_conflict
from ..files import abbreviate_home, get_command_line
from ..hashing import compute_digest
from ..jit.machine import get_target_cpu
from ..model.model import Model
from ..model.parts import PARAMETERS
from ..results import schema
from ..versions import get_package_version

# A result without tasks or first-passage times keeps this format, which psim 2 can read.
_COMPATIBLE_FORMAT_VERSION = 2


def build_metadata(configuration: Configuration) -> dict[str, object]:
    """Return the result's attributes that are the same at all points, and known before the run."""
    spec = configuration.build_spec()
    has_tasks = any(models[0].parameters.switch for models in configuration.model_groups)
    needs_latest_format = configuration.conditions or has_tasks
    metadata: dict[str, object] = {
        "psim_format": schema.FORMAT_VERSION if needs_latest_format else _COMPATIBLE_FORMAT_VERSION,
        "scenario": configuration.scenario,
        "engine": configuration.engine,
    }
    metadata |= {name: str(spec[name]) for name in ("seed", "shard", "data_hash") if name in spec}
    metadata["model_hash"] = configuration.model_hash
    metadata |= _build_function_metadata(configuration)
    if configuration.derived_names:
        metadata["derived"] = " ".join(configuration.derived_names)
    if configuration.conditions:
        metadata["conditions"] = "; ".join(cast(list[str], spec["passage"]))
    metadata |= _get_preprocessing_metadata(configuration.models[0])
    metadata["command"] = get_command_line()
    metadata["cpu"] = f"{platform.machine()} {get_target_cpu()[0]}"
    return metadata | get_package_versions()


def _build_function_metadata(configuration: Configuration) -> dict[str, str]:
    """Return the source of the user-defined rules, teachers and activations, and a hash of all."""
    metadata = {}
    function_hashes: list[str] = []
    for role, functions in configuration.functions_by_role.items():
        sources = [function.source for function in functions if function.is_user_defined]
        if sources:
            metadata[f"{role}_source"] = "\n".join(dict.fromkeys(sources))
        function_hashes.extend(map(hash_function, functions))
    return metadata | {"rule_hash": compute_digest(function_hashes)}


def _get_preprocessing_metadata(model: Model) -> dict[str, object]:
    """Return the input scaling and class names of --data, which a user of saved weights needs."""
    if not model.data:
        return {}
    metadata: dict[str, object] = {
        "input_mean": model.data.mean.tolist(),
        "input_scale": model.data.scale.tolist(),
    }
    if model.has_labelled_inputs and model.student.name != "real":
        metadata["classes"] = list(model.data.classes or ())
    return metadata


@cache
def get_package_versions() -> dict[str, str]:
    """Return the versions of psim, Python and the numerical libraries, keyed by NAME_version."""
    versions = {"psim": __version__, "python": platform.python_version()}
    for name in ("numpy", "numba", "scipy", "h5py"):
        versions[name] = get_package_version(name)
    return {f"{name}_version": version for name, version in versions.items()}


def serialize_parameters(model: Model) -> dict[str, object]:
    """Return the parameters that apply to `model` as numbers and strings, by attribute name.

    A parameter of the rule is called rule_NAME if NAME is taken. A scheduled parameter is replaced
    by NAME_schedule, whose value has the form "α:value,α:value".
    """
    attributes = _serialize_builtin_parameters(model)
    attribute_names = {name: name for name in attributes}  # by key in `model.values`
    for name in model.rule.parameter_defaults:
        attribute_name = f"rule_{name}" if name in attributes or has_name_conflict(name) else name
        attribute_names[f"user_{name}"] = attribute_name
        attributes[attribute_name] = model.values[f"user_{name}"]
    for name, stages in model.schedules.items():
        del attributes[attribute_names[name]]
        attributes[f"{attribute_names[name]}_schedule"] = ",".join(
            f"{alpha:.15g}:{value:.15g}" for alpha, value in stages
        )
    return attributes


def _serialize_builtin_parameters(model: Model) -> dict[str, object]:
    """Return the applicable parameters of the model's parts, as values that HDF5 can store."""
    attributes: dict[str, object] = {}
    for name, parameter in PARAMETERS.items():
        value = model.values[name]
        if value is None and parameter.is_applicable(model):
            value = parameter.get_implied_value(model)
        is_reported = parameter.is_always_reported or parameter.is_applicable(model)
        is_replaced_by_data = model.data and name == "inputs"
        if value is None or not is_reported or is_replaced_by_data or _is_shadowed(model, name):
            continue
        attributes[name] = value
    if model.data:
        attributes["data"] = abbreviate_home(str(model.data.source))
    if model.parameters.cluster:
        attributes["cluster"] = repr([cluster._asdict() for cluster in model.parameters.cluster])
    for name, value in attributes.items():
        if isinstance(value, tuple | dict):
            attributes[name] = json.dumps(value)
        elif isinstance(value, bool):
            attributes[name] = int(value)
    return attributes


def _is_shadowed(model: Model, name: str) -> bool:
    """Return whether the rule's parameter or state `name` hides an unused built-in parameter."""
    is_rule_name = name in model.rule.parameter_defaults or name in model.rule.traits.state
    return is_rule_name and name not in model.nondefault_parameters and not has_name_conflict(name)
