"""The parts of the model. Each module has a `part`, as model/part.py describes."""

from ..part import Parameter, Part, import_submodules, load_part

PARTS: list[Part] = [*map(load_part, import_submodules(__name__))]
PARAMETERS: dict[str, Parameter] = {
    parameter.name: parameter for part in PARTS for parameter in part.parameters
}
