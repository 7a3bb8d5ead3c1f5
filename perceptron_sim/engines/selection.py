"""Select the engine for a model. Engines are imported lazily, so that options validate quickly."""

from importlib import import_module
from typing import TYPE_CHECKING

from ..model.model import Model

if TYPE_CHECKING:
    from .engine import AnyEngine

# For each --device and --engine, the "module:class" of the tuned engine and of the general engine.
_ENGINE_PATHS = {
    "cpu": {
        "overlaps": ("overlaps.single:SingleChainEngine", "overlaps.general:GeneralChainEngine"),
        "weights": ("weights.bit_pass:BitPassEngine", "weights.general:GeneralWeightsEngine"),
    },
    "gpu": {
        "overlaps": ("gpu.chain:GpuSingleChainEngine", "gpu.chain:GpuGeneralChainEngine"),
        "weights": ("gpu.weights:GpuBitPassEngine", "gpu.weights:GpuWeightsEngine"),
    },
}
DEVICES = tuple(_ENGINE_PATHS)
ENGINE_NAMES = tuple(_ENGINE_PATHS["cpu"])


def get_unsupported_reason(engine_name: str, model: Model) -> str | None:
    """Return an error message if the engine `engine_name` cannot run `model`, and else None."""
    if engine_name == "weights":
        return None
    parameters = model.parameters
    if model.stores_examples or model.has_spectrum:
        if model.stores_examples:
            option = "--data" if parameters.data else "--training-set"
        else:
            option = "--spectrum" if parameters.spectrum else "--teacher-spectrum"
        return f"the overlap engine does not support {option}; use --engine weights"
    if parameters.inputs == "binary":
        return (
            "the overlap engine is exact only for Gaussian inputs, got --inputs binary; "
            "add --inputs gaussian"
        )
    # Weight noise depends on the length of the full input, which the chain omits within a batch.
    min_omega = min(model.get_schedule_values("omega"))
    if parameters.batch > 1 and min_omega < 1:
        return (
            f"the overlap engine does not support --batch {parameters.batch} with weight noise, "
            f"got --omega {min_omega:g}; use --engine weights"
        )
    vector_count = parameters.units * len(model.step.vector_names)
    new_directions_per_step = parameters.units if parameters.batch > 1 else 1
    min_n = model.axis_count + vector_count + new_directions_per_step
    if not model.is_theory_only and parameters.n < min_n:
        return (
            f"the overlap engine requires N ≥ {min_n} for this model, got --n {parameters.n}; "
            "use --engine weights"
        )
    return None


def select_engine(engine_name: str, model: Model, device: str = "cpu") -> "type[AnyEngine]":
    """Return the tuned class of `engine_name` if it supports `model`, and else the general one."""
    for path in _ENGINE_PATHS[device][engine_name]:
        module_name, _, class_name = path.partition(":")
        engine: type[AnyEngine] = getattr(import_module(f"{__package__}.{module_name}"), class_name)
        if engine.supports_model(model):
            break
    return engine
