"""Build the model at each point of a sweep from the parsed options."""

from collections.abc import Callable, Collection, Mapping
from functools import lru_cache, partial
from typing import TYPE_CHECKING, TypeVar, cast

from .. import parsing
from ..errors import BadInput
from ..model.activation import Activation
from ..model.builder import build_model, resolve_activation, resolve_rule
from ..model.model import Model
from ..model.parts import PARAMETERS
from ..model.rule import Rule
from ..parsing import FunctionReference
from .option_formulas import evaluate_options_at_n, find_formula_options
from .options import FUNCTION_OPTIONS, ParsedOptions, get_swept_functions
from .parameter_tables import ParameterTables, parse_parameter_tables
from .scenarios import SCENARIOS

if TYPE_CHECKING:
    from ..data.examples import PreparedData

NamedFunction = TypeVar("NamedFunction", bound=Rule | Activation)
_MAX_CACHED_N_VALUES = 1000


class ModelFactory:
    """Builds the model at each point of a sweep, and evaluates formulas at that point's N.

    Attributes:
        fixed_values: each parameter's value where it is not swept, at the first N.
        tables: the parsed `set`, `sweep` and `schedule`, at the first N.
        sweep: the values along each axis, with rules, teachers and activations loaded.
    """

    def __init__(self, options: ParsedOptions, rules: list[Rule], first_n: int) -> None:
        self._rules = rules
        self._first_n = first_n
        self._has_formulas = bool(find_formula_options(options))
        self.fixed_values, self.tables = self._evaluate_at_n(options, first_n)
        self.sweep = dict(self.tables.sweep)
        if "rule" in self.sweep:
            self.sweep["rule"] = [*rules]
        for role in {"teacher", "activation"} & self.sweep.keys():
            resolve = partial(resolve_activation, role=role)
            self.sweep[role] = [*_resolve_swept_functions(options, role, resolve)]
        # Swept values contain no formulas, so they need not be parsed again at each N.
        self._evaluate_at_n_cached = lru_cache(_MAX_CACHED_N_VALUES)(
            partial(self._evaluate_at_n, options | {"sweep": {}})
        )

    def _evaluate_at_n(
        self, options: ParsedOptions, n: int
    ) -> tuple[dict[str, object], ParameterTables]:
        """Return each parameter's unswept value and the parsed tables, at input dimension `n`."""
        options = evaluate_options_at_n(options, n)
        values = _get_fixed_values(options)
        values |= {"n": n, "rule": self._rules[0] if self._rules else None}
        for role in ("teacher", "activation"):
            if values[role]:
                values[role] = resolve_activation(cast(FunctionReference, values[role]), role)
        try:
            return values, parse_parameter_tables(options, self._rules)
        except BadInput as error:
            raise self._add_n_to_error(error, n) from None

    def _add_n_to_error(self, error: BadInput, n: int) -> BadInput:
        """Return `error`, prefixed with the value of n if any option depends on it."""
        return BadInput(f"at n = {n}, {error}") if self._has_formulas else error

    def build_point_model(
        self,
        point: Mapping[str, object],
        derived_defaults: Mapping[str, float] = {},
        *,
        explicit_names: Collection[str],
        data: "PreparedData | None",
        theory_only: bool,
    ) -> Model:
        """Return the validated model at one point of the sweep.

        Args:
            point: one value from each axis of `self.sweep`.
            derived_defaults: values that replace the defaults which the model would derive.
            explicit_names: the parameters that the user set, swept or scheduled.
            data: the examples of the option `data`, if it is set.
            theory_only: whether only the N → ∞ theory is requested.
        """
        fixed_values, tables = self.fixed_values, self.tables
        n = cast(int, point.get("n", self._first_n))
        if self._has_formulas and n != self._first_n:
            values_at_n, tables = self._evaluate_at_n_cached(n)
            # All points use the same function objects, so that they share their compiled kernels.
            fixed_values = values_at_n | {role: fixed_values[role] for role in FUNCTION_OPTIONS}
        values = fixed_values | {
            name: value for name, value in point.items() if name not in tables.rule_parameter_names
        }
        rule = cast(Rule | None, values["rule"])
        table_values, schedules = tables.resolve_rule_parameters(rule, point)
        values |= table_values
        try:
            return build_model(
                values, explicit_names, schedules, data, theory_only, derived_defaults
            )
        except BadInput as error:
            raise self._add_n_to_error(error, n) from None


def get_n_values(
    options: ParsedOptions, data: "PreparedData | None", theory_only: bool
) -> list[int]:
    """Return the input dimensions of a run: that of `data`, the explicit ones, or the default.

    Raises:
        BadInput: if an explicit N conflicts with `data`, or the theory needs one for a formula.
    """
    explicit_values = [options["n"]] if "n" in options else []
    if "n" in options.get("sweep", {}):
        parse_n = cast(parsing.Parser[int], PARAMETERS["n"].parse)
        parse_axis = partial(
            parsing.parse_sweep_values, parse_element=parse_n, round_to_integer=True
        )
        explicit_values = parsing.parse_required_value(
            parse_axis, options["sweep"]["n"], "--sweep n"
        )
    if data and explicit_values not in ([], [data.n]):
        raise BadInput(f"{data.source} sets N = {data.n}; drop --n")
    if theory_only and not explicit_values and (labels := find_formula_options(options)):
        raise BadInput(f"{labels[0]} has a formula in n, so the theory needs --n")
    if data:
        return [data.n]
    return explicit_values or [cast(int, _get_fixed_values(options)["n"])]


def _get_fixed_values(options: ParsedOptions) -> dict[str, object]:
    """Return each parameter's explicit value, or else the scenario's default, or else its own."""
    if "scenario" not in options:
        raise BadInput(f"no scenario is given; choose --scenario from {', '.join(SCENARIOS)}")
    defaults = {name: parameter.default for name, parameter in PARAMETERS.items()}
    explicit_values = {name: value for name, value in options.items() if name in PARAMETERS}
    return defaults | SCENARIOS[options["scenario"]].defaults | explicit_values


def resolve_rules(options: ParsedOptions) -> list[Rule]:
    """Load the swept rules, or the single rule. The list is empty if the labels select the rule."""
    fixed_rule = cast(FunctionReference | None, _get_fixed_values(options)["rule"])
    if "rule" in options.get("sweep", {}):
        return _resolve_swept_functions(options, "rule", resolve_rule)
    return [resolve_rule(fixed_rule)] if fixed_rule else []


def _resolve_swept_functions(
    options: ParsedOptions, role: str, resolve: Callable[[FunctionReference], NamedFunction]
) -> list[NamedFunction]:
    """Load the functions of a sweep over `role` with `resolve`, and require distinct names."""
    functions = [resolve(reference) for reference in get_swept_functions(options, role)]
    if len({function.name for function in functions}) < len(functions):
        raise BadInput(f"--sweep {role} has two {role}s of the same name; rename one")
    return functions
