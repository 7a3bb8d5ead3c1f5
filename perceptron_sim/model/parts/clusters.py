"""Clustered inputs: the mirror pair of [96], clusters on orthogonal axes, or an explicit list.

mixture.py builds the distribution from these parameters.
"""

import math
from typing import TYPE_CHECKING

from ... import limits, parsing
from ...errors import BadInput
from ..effects import Effect
from ..mixture import parse_clusters
from ..part import INPUTS_SECTION, Parameter, Part

if TYPE_CHECKING:
    from ..model import Model


def _is_mirror_pair(model: "Model") -> bool:
    return model.mixture.is_mirror_pair


part = Part(
    Parameter(
        name="rho",
        default=0.0,
        parse=parsing.make_float_parser(0, 1e4),
        help="Distance ρ of the cluster centres from the origin; at most √N with binary inputs.",
        section=INPUTS_SECTION,
        symbol=r"\rho",
        is_applicable=lambda model: not model.parameters.cluster,
        is_always_reported=True,
    ),
    Parameter(
        name="eta",
        default=0.0,
        parse=parsing.make_float_parser(-1, 1),
        help="Overlap η of the teacher with the axis through two clusters. The learning rate is "
        "--rate.",
        section=INPUTS_SECTION,
        symbol=r"\eta",
        is_applicable=_is_mirror_pair,
        is_always_reported=True,
    ),
    Parameter(
        name="balance",
        default=0.5,
        parse=parsing.make_float_parser(0, 1),
        help="Probability of the first of two clusters, whose label is +1.",
        section=INPUTS_SECTION,
        symbol="p_+",
        is_applicable=_is_mirror_pair,
    ),
    Parameter(
        name="clusters",
        default=2,
        parse=parsing.make_integer_parser(2, limits.MAX_UNITS),
        help="Number of clusters. Two have opposite centres; more lie on orthogonal axes.",
        section=INPUTS_SECTION,
        symbol="L",
        metavar="L",
        annotation="int",
        is_applicable=lambda model: model.mixture.is_clustered and not model.parameters.cluster,
    ),
    Parameter(
        name="cluster",
        default=None,
        parse=parse_clusters,
        help="Explicit clusters, instead of --rho, --eta, --balance and --clusters. Each has a "
        "centre, and optionally a weight, a spread and a label. Write [[cluster]] tables in a "
        "config, or a TOML list such as '[{centre=[1,0]},{centre=[0,1]}]'.",
        section=INPUTS_SECTION,
        metavar="LIST",
        annotation="str | Sequence[Mapping[str, object]]",
        resolved_type="tuple[Cluster, ...] | None",
    ),
    effects=Effect.CLUSTERED_INPUTS,
)


@part.add_validator
def _validate_clusters(model: "Model") -> None:
    """Reject clusters with a data file or a spectrum, and those that binary inputs cannot form."""
    parameters, mixture = model.parameters, model.mixture
    if not mixture.is_clustered:
        return
    if parameters.data or model.has_spectrum:
        hint = "give --rho 0" if mixture.is_mirror_pair else "use a scenario such as regression"
        raise BadInput(
            "clusters cannot be combined with --data, --spectrum or --teacher-spectrum; "
            f"{hint}, or drop those options"
        )
    if parameters.inputs != "binary" or model.is_theory_only:
        return
    if not mixture.is_mirror_pair:
        raise BadInput("binary inputs exist only for two mirrored clusters; add --inputs gaussian")
    max_rho = math.sqrt(parameters.n)
    if parameters.rho > max_rho:
        raise BadInput(
            f"binary inputs need ρ ≤ √N = {max_rho:g}, but --rho is {parameters.rho:g}; "
            "lower it, raise --n, or use --inputs gaussian"
        )
