"""The power laws of `--spectrum` and `--teacher-spectrum`, as arrays over the N components."""

import numpy as np

from ..arrays import Array
from .model import Model


def compute_input_variances(model: Model) -> Array:
    """Return the variance s_i ∝ i^(−spectrum) of each input component, normalized to mean 1."""
    variances = np.arange(1.0, model.parameters.n + 1) ** -model.parameters.spectrum
    return np.asarray(variances / variances.mean())


def compute_teacher_components(model: Model) -> Array:
    """Return the teacher's B_i ∝ i^(−teacher_spectrum/2), scaled so its field has variance 1."""
    components = np.arange(1.0, model.parameters.n + 1) ** (-model.parameters.teacher_spectrum / 2)
    field_variance = (compute_input_variances(model) * components * components).mean()
    return np.asarray(components / np.sqrt(field_variance))
