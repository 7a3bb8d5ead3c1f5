"""The running estimate Λ (`lam_hat`) of the student's error rate, for any rule that reads it."""

from ... import parsing
from ..effects import Effect
from ..part import Parameter, Part, StateVariable

part = Part(
    Parameter(
        name="adapt_rate",
        default=0.5,
        parse=parsing.make_float_parser(0, 1e6),
        help="Rate at which an adaptive rule's noise estimate Λ tracks the student's error rate.",
        symbol=r"\gamma_\Lambda",
        is_schedulable=True,
        is_per_step=True,
        is_applicable=lambda model: model.rule.reads_any("lam_hat"),
    ),
    states=[
        StateVariable(
            name="lam_hat",
            get_initial_value=lambda model: model.parameters.assume_lam or 0.0,
            output_name="lam_hat",
            description="the student's estimate of the noise",
            symbol=r"\Lambda",
            is_omitted_if_unused=True,
        )
    ],
    is_always_active=True,
    effects=Effect.NONE,
)


@part.define_quantity
def lam_hat_change(h: float, lam_hat: float, adapt_rate: float) -> float:
    """Return dΛ/dα for the moving average Λ of the student's mistakes (h ≤ 0): [95] eq. 11."""
    return adapt_rate * ((1.0 if h <= 0 else 0.0) - lam_hat)
