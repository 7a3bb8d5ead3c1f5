"""The messages that explain why a simulated student has failed."""

import math

from ..model.effects import Effect
from ..model.model import Model

# Noise only changes the label, so if the update is 0 at J = 0, the rule is the cause. A part with
# any other effect on the update may be the cause itself.
_LABEL_NOISE_EFFECTS = Effect.TEACHER_FIELD_NOISE | Effect.TARGET_NOISE
# A failed student with a smaller Q has collapsed. Any other has diverged.
_COLLAPSED_Q = 1e-100


def describe_zero_weights(model: Model) -> str:
    """Return the message for a student of `model` that has stayed at J = 0 for the entire run."""
    update_parts = model.step.get_contributing_parts("weights_update")
    suspect_parts = update_parts.intersection(model.get_unsupported_parts(_LABEL_NOISE_EFFECTS))
    if suspect_parts:
        part_names = " and ".join(sorted(suspect_parts))
        return f"J never left 0, since its update is 0 there with {part_names}"
    return (
        f"under rule {model.rule.name}, J never left 0, since the rule gives 0 there; "
        "start at --q0 1, mark the rule @learning_rule(q0=1), or test x <= 0"
    )


def describe_norm_failure(model: Model, q: float) -> str:
    """Return the cause and a hint for a student of `model` that went out of range with Q = `q`."""
    cause = "the student's norm collapsed" if q < _COLLAPSED_Q else "the student diverged"
    hint = "lower --rate" if model.student.name == "real" else "check the rule and its rates"
    if not math.isfinite(q):
        return f"{cause}; {hint}"
    if model.rule.function.is_user_defined and model.student.name == "sign":
        hint += "; if f grows as √q, mark the rule @learning_rule(scale_free=True)"
    return f"{cause} (Q = {q:.0e}); {hint}"
