"""Learnt second-layer weights: v_k ← v_k + head_rate · γ δ′_k/N.

δ′_k (`head_delta`) is the rule's value with g(y_k) in place of `slope`. For rule `gradient` this is
gradient descent on both layers, as in Goldt et al., NeurIPS 32 (2019).
"""

from typing import TYPE_CHECKING

from ... import parsing
from ...errors import BadInput
from ..effects import Effect
from ..part import Parameter, Part
from .head import HEAD_STATE

if TYPE_CHECKING:
    from ..model import Model

part = Part(
    Parameter(
        name="head_rate",
        default=0.0,
        parse=parsing.make_float_parser(0, 1e6),
        help="Learn the second-layer weights, at this multiple of the learning rate.",
        symbol=r"\gamma_v",
        is_schedulable=True,
    ),
    required_parts=["head"],
    learned_scalar="head",
    states=[
        HEAD_STATE._replace(
            output_name="heads",
            description="weight of the unit in the output",
            symbol="v",
            is_per_task=True,
        )
    ],
    rule_calls={"head_delta": {"slope": "unit_activity"}},
    effects=Effect.LEARNT_HEAD,
)


@part.define_quantity
def head_change(head_rate: float, learning_rate: float, head_delta: float) -> float:
    """Return dv/dα for a unit's second-layer weight v, whose error signal is `head_delta`."""
    return head_rate * learning_rate * head_delta


@part.add_validator
def _validate_rule_reads_slope(model: "Model") -> None:
    """Require a rule that reads `slope`, which is replaced to obtain the second layer's update."""
    if not model.rule.reads_any("slope"):
        raise BadInput(
            f"rule {model.rule.name} does not read slope, so it cannot learn second-layer weights; "
            "drop --head-rate, or use --rule gradient"
        )
