"""The built-in real-valued activations. Each module has an `ACTIVATION` or a list `ACTIVATIONS`."""

from ..activation import Activation
from ..part import import_submodules

ACTIVATIONS: dict[str, Activation] = {
    activation.name: activation
    for module in import_submodules(__name__)
    for activation in getattr(module, "ACTIVATIONS", None) or [module.ACTIVATION]
}
