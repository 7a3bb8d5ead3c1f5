"""The configurations for which an earlier release stored wrong numbers.

Such a configuration has a new identity, so an earlier result neither satisfies a rerun nor merges
with new shards. All other configurations keep the identity that they had in release 3.
"""

from collections.abc import Callable, Sequence
from typing import NamedTuple

from .. import parsing
from ..model.model import Model


class Correction(NamedTuple):
    """A fix that changed the numbers of some configurations."""

    name: str  # part of the identity, so it must never change
    release: int  # the first release with the correct numbers
    description: str
    applies_to: Callable[[Model, Sequence[float]], bool]  # takes a model and its recorded α


def _has_batch_rounding_mismatch(model: Model, alphas: Sequence[float]) -> bool:
    """Whether the last completed batch at a recorded α or a switch is not the nearest one."""
    n, batch = model.parameters.n, model.parameters.batch
    switch_alphas = parsing.to_tuple(model.parameters.switch or ())
    return batch > 1 and any(
        model.count_examples_at(alpha) != batch * round(alpha * n / batch)
        for alpha in (*alphas, *switch_alphas)
    )


def _has_sign_targets(model: Model, _alphas: Sequence[float]) -> bool:
    """Whether a real-valued student learns from the teacher `sign`."""
    return model.teacher.name == "sign" and model.student.name == "real"


def _is_scale_free_with_steps(model: Model, _alphas: Sequence[float]) -> bool:
    """Whether a scale-free rule has batches, momentum or averaging."""
    return model.rule.traits.scale_free and bool(model.is_discrete or model.step.auxiliary_vectors)


CORRECTIONS = (
    Correction(
        "completed-batches",
        4,
        "a value at α is now that of the last completed batch, not of the nearest one",
        _has_batch_rounding_mismatch,
    ),
    Correction(
        "sign-targets",
        4,
        "the target of teacher sign is now sign(u) for a real-valued student, not u",
        _has_sign_targets,
    ),
    Correction(
        "scale-free-norm",
        4,
        "a scale-free rule with batches, momentum or averaging is now followed at any norm",
        _is_scale_free_with_steps,
    ),
)


def find_corrections(models: Sequence[Model], alphas: Sequence[float]) -> list[Correction]:
    """Return the corrections that apply to any of `models`, recorded at `alphas`."""
    # A sweep can be large, so only one model is tested for each combination that the tests read.
    distinct_models = {
        (model.step, model.parameters.n, model.parameters.batch, model.parameters.switch): model
        for model in models
    }.values()
    return [
        correction
        for correction in CORRECTIONS
        if any(correction.applies_to(model, alphas) for model in distinct_models)
    ]
