"""The distribution of the input components, and their number N."""

from ... import limits, parsing
from ..effects import Effect
from ..part import INPUTS_SECTION, Parameter, Part

part = Part(
    Parameter(
        name="inputs",
        default="binary",
        parse=parsing.make_choice_parser("binary", "gaussian"),
        help="Distribution of each input component: binary (±1) or gaussian.",
        section=INPUTS_SECTION,
        metavar="TYPE",
        annotation="str",
        is_applicable=lambda model: not model.parameters.data,
        is_always_reported=True,
    ),
    Parameter(
        name="n",
        default=1000,
        parse=parsing.make_integer_parser(4, limits.MAX_N),
        help="Input dimension N, at least 4.",
        section=INPUTS_SECTION,
        symbol="N",
        metavar="N",
        annotation="int",
        is_always_reported=True,
    ),
    effects=Effect.NONE,
)
