"""The noise levels that a rule assumes. By default they are the true ones."""

from typing import TYPE_CHECKING

from ... import parsing
from ..effects import Effect
from ..part import Parameter, Part

if TYPE_CHECKING:
    from ..model import Model


def _get_implied_assume_lam(model: "Model") -> object:
    """Return the default of `assume_lam`: an adaptive rule's initial estimate 0, or the true λ."""
    return 0.0 if model.rule.reads_any("lam_hat") else model.get_unscheduled_value("lam")


part = Part(
    Parameter(
        name="assume_lam",
        default=None,
        parse=parsing.make_float_parser(0, 0.5, exclude_max=True),
        help="Output noise λ that the rule optimal assumes; by default the true λ. For an adaptive "
        "rule, the initial value of its noise estimate Λ.",
        symbol=r"\lambda_\mathrm{assumed}",
        is_schedulable=True,
        is_applicable=lambda model: model.rule.reads_any("assume_lam", "lam_hat"),
        get_implied_value=_get_implied_assume_lam,
    ),
    Parameter(
        name="assume_omega",
        default=None,
        parse=parsing.make_float_parser(0, 1, exclude_min=True),
        help="Weight noise ω that the rule optimal assumes; by default the true ω.",
        symbol=r"\omega_\mathrm{assumed}",
        is_schedulable=True,
        is_applicable=lambda model: model.rule.reads_any("assume_omega"),
        get_implied_value=lambda model: model.get_unscheduled_value("omega"),
    ),
    is_always_active=True,
    effects=Effect.NONE,
)


@part.define_quantity
def assume_lam(assume_lam: float | None, lam: float) -> float:
    """Return the assumed output noise, or the true `lam` if none is specified."""
    return lam if assume_lam is None else assume_lam


@part.define_quantity
def assume_omega(assume_omega: float | None, omega: float) -> float:
    """Return the assumed weight noise, or the true `omega` if none is specified."""
    return omega if assume_omega is None else assume_omega
