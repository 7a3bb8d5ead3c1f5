"""Validation of compiled user-defined functions, and diagnosis of their failures in a run."""

import math
from collections.abc import Iterable, Sequence

import numpy as np

from ..arrays import Array
from ..errors import BadInput
from ..jit.machine import is_jit_disabled
from ..model.composer import QuantityDefinition, build_positional_wrapper
from ..model.model import Model
from ..model.order_parameters import build_initial_states
from ..model.step import StepGraph
from .elementwise import ElementwiseEvaluator

_TRIAL_COUNT = 400  # Argument sets on which compiled code is compared with Python.
_WINDOW_TRIAL_COUNT = 60  # Argument sets on which a rule's window is checked.
_TRIAL_MODEL_COUNT = 20  # Draws from the models of a sweep, whose constants the trials use.
_EDGE_CASE_PROBABILITY = 0.15  # The probability that a trial value is an edge case, such as 0.
# Compiled code rounds differently from Python. The scaled tolerance is relative to the median
# magnitude of the results, and covers cancellation near a zero of the function.
_RELATIVE_TOLERANCE = 1e-6
_SCALED_TOLERANCE = 1e-9
_ABSOLUTE_TOLERANCE = 1e-12
# The largest update allowed outside a rule's window, relative to its peak update.
_WINDOW_TOLERANCE = 1e-8
# Windows are checked for |h|/√q below this value. Larger fields have a probability of 3e-12.
_MAX_NORMALIZED_FIELD = 7
# An argument of this magnitude shows that the student diverged before the function failed.
_DIVERGENCE_THRESHOLD = 1e100
_MAX_ERROR_LENGTH = 100  # Characters of an exception's text that a message quotes.


def _call_in_python(
    definition: QuantityDefinition, arguments: Iterable[float]
) -> Array | Exception:
    """Call a user-defined function as plain Python, and return its results or its exception."""
    try:
        with np.errstate(all="ignore"):
            results = build_positional_wrapper(definition)(*map(float, arguments))
            return np.array(results, float).ravel()
    except Exception as error:
        return error


def _format_call(definition: QuantityDefinition, arguments: Iterable[float]) -> str:
    """Return the text of a call to the function of `definition`, such as "rule(h=1, q=2)"."""
    keyword_arguments = (
        f"{name}={value:.10g}" for name, value in zip(definition.arguments, arguments, strict=False)
    )
    return f"{definition.function.implementation.__name__}({', '.join(keyword_arguments)})"


def _format_outcome(outcome: Array | Exception) -> str:
    """Return "raises ..." or "returns ..." for a result of `_call_in_python`."""
    if isinstance(outcome, Exception):
        hint = " (numpy.exp gives inf instead)" if "math range" in str(outcome) else ""
        return f"raises {type(outcome).__name__}: {str(outcome)[:_MAX_ERROR_LENGTH]}{hint}"
    return f"returns {', '.join(f'{value:.10g}' for value in outcome)}"


def explain_fault(step: StepGraph, fault: float, arguments: Array) -> str | None:
    """Return a message that explains the failure of a user-defined function in one lane.

    `fault` and `arguments` are that lane's `LaneRecord.fault` and `LaneRecord.fault_arguments`. The
    result is None if no function failed, or if the student had already diverged.
    """
    if not fault:
        return None
    definition = step.user_definitions[int(fault) - 1]
    values_by_name = dict(zip(definition.arguments.values(), arguments.tolist(), strict=False))
    if not all(
        abs(value) < _DIVERGENCE_THRESHOLD for name, value in values_by_name.items() if name != "n"
    ):
        return None
    outcome = _call_in_python(definition, values_by_name.values())
    if not isinstance(outcome, Exception) and np.isfinite(outcome).all():
        call = _format_call(definition, arguments)
        return f"{call} needs a number beyond 64 bits or has an intermediate nan; use floats"
    return f"{_format_call(definition, arguments)} {_format_outcome(outcome)}"


def compile_user_functions(model: Model) -> None:
    """Compile and cache each user-defined function of `model`. Raise BadInput if one fails."""
    if is_jit_disabled():
        return
    for definition in model.step.user_definitions:
        ElementwiseEvaluator(
            model, model.step, definition.results, [*definition.arguments.values()]
        )


def verify_user_functions(models: Sequence[Model], last_alpha: float) -> None:
    """Raise BadInput if a compiled user-defined function differs from its Python original.

    Both are evaluated on random trial arguments for `models`, with α up to `last_alpha`.
    """
    if is_jit_disabled():
        return
    step = models[0].step
    for definition in step.user_definitions:
        # With several definitions, the evaluator's output is not this function's result alone.
        if len(step.definitions[definition.results[0]]) == 1:
            _verify_definition(definition, models, last_alpha)


def _verify_definition(
    definition: QuantityDefinition, models: Sequence[Model], last_alpha: float
) -> None:
    """Raise BadInput at the first trial on which compiled `definition` differs from Python."""
    names = [*definition.arguments.values()]
    trial = sample_trial_arguments(models, last_alpha, _TRIAL_COUNT)
    argument_rows = np.array([trial[name] for name in names]).reshape(len(names), _TRIAL_COUNT).T
    evaluate = ElementwiseEvaluator(models[0], models[0].step, definition.results, names)
    result_rows = evaluate(**trial).T
    python_function = build_positional_wrapper(definition)
    scale = np.median(np.abs(np.nan_to_num(result_rows, posinf=0, neginf=0)))
    tolerance = _SCALED_TOLERANCE * scale + _ABSOLUTE_TOLERANCE
    for arguments, compiled_results in zip(argument_rows.tolist(), result_rows, strict=True):
        if np.isnan(compiled_results).any():  # A NaN stops a run, so it cannot go unnoticed.
            continue
        try:
            with np.errstate(all="ignore"):
                python_results = np.ravel(python_function(*arguments)).tolist()
            is_close = all(
                math.isclose(actual, expected, rel_tol=_RELATIVE_TOLERANCE, abs_tol=tolerance)
                for actual, expected in zip(compiled_results.tolist(), python_results, strict=True)
            )
        except Exception:
            is_close = False
        if not is_close:
            call = _format_call(definition, arguments)
            python_outcome = _format_outcome(_call_in_python(definition, arguments))
            raise BadInput(
                f"{definition.function.source_location}: in Python {call} {python_outcome}, "
                f"but compiled it {_format_outcome(compiled_results)}; write that part with floats"
            )


def sample_trial_arguments(
    models: Sequence[Model], last_alpha: float, count: int
) -> dict[str, Array]:
    """Return `count` trial values of each quantity that a user-defined function can read.

    Constants come from random stages of `models`, and α is at most `last_alpha`. The values span
    several orders of magnitude, include edge cases, and are the same in every call.
    """
    rng, model = np.random.default_rng(0), models[0]

    def insert_edge_cases(edge_values: list[float], regular_values: Array) -> Array:
        is_edge_case = rng.random(count) < _EDGE_CASE_PROBABILITY
        return np.where(is_edge_case, rng.choice(edge_values, count), regular_values)

    def sample_log_uniform(low: float, high: float) -> Array:
        return np.exp(rng.uniform(math.log(low), math.log(high), count))

    model_indices = sorted({*rng.integers(len(models), size=_TRIAL_MODEL_COUNT).tolist()})
    constant_tables = []
    for index in model_indices:
        stage = int(rng.integers(len(models[index].stage_alphas)))
        constant_tables.append(models[index].compute_constants(stage))
    table_indices = rng.integers(len(constant_tables), size=count)
    trial = {
        name: np.array([table[name] for table in constant_tables])[table_indices]
        for name in constant_tables[0]
    }
    q = np.where(
        rng.random(count) < 0.5, 1 - sample_log_uniform(1e-6, 1), sample_log_uniform(1e-2, 1e2)
    )
    x = insert_edge_cases([0.0], rng.normal(size=count) * sample_log_uniform(0.03, 3))
    one_minus_r2 = sample_log_uniform(1e-6, 1)
    label, output = rng.choice([-1.0, 1.0], (2, count))
    if model.student.name == "real":
        label, output = rng.normal(size=(2, count))
    elif model.student.name != "sign":  # Labels and outputs are 0 or 1.
        label, output = (label + 1) / 2, (output + 1) / 2
    alpha_fraction = np.where(
        rng.random(count) < 0.5, rng.random(count), sample_log_uniform(1e-4, 1)
    )
    alpha = alpha_fraction * last_alpha
    field = x * np.sqrt(q) * (label if model.student.name == "sign" else 1)
    trial |= {"x": x, "h": x * np.sqrt(q), "q": q, "one_minus_q": np.maximum(1 - q, 1e-30)}
    trial |= {"r": np.sqrt(1 - one_minus_r2), "one_minus_r2": one_minus_r2}
    trial |= {"label": label, "output": output}
    trial |= {"alpha": np.where(rng.random(count) < _EDGE_CASE_PROBABILITY, np.floor(alpha), alpha)}
    trial |= {"slope": rng.random(count), "softmax": rng.random(count)}
    trial |= dict.fromkeys(("field", "field_above", "field_below"), field)
    trial |= {"scaled_field": 2 * rng.normal(size=count)}
    initial_states = build_initial_states(model)
    for state, (initial_value, *_) in zip(model.step.states, initial_states, strict=True):
        regular_values = (initial_value or 0.5) * rng.uniform(0, 2, count)
        trial[state.name] = insert_edge_cases([initial_value], regular_values)
    if model.step.has_name("head_rate"):
        # The activity replaces the slope in the rule's second call, which updates the head.
        trial["unit_activity"] = rng.normal(size=count)
    return trial


def validate_window(models: Sequence[Model], last_alpha: float) -> None:
    """Raise BadInput if the rule's update is not negligible outside its declared window of h.

    The rule is evaluated on random trial arguments for `models`, with α up to `last_alpha`.
    """
    model, step = models[0], models[0].step
    trial = sample_trial_arguments(models, last_alpha, _WINDOW_TRIAL_COUNT)
    input_names = [*trial]
    evaluate_window = ElementwiseEvaluator(model, step, ("window_low", "window_high"), input_names)
    low, high = evaluate_window(**trial)
    norm = np.sqrt(trial["q"])
    # The fields h [field, trial] are a uniform grid, and geometric grids around both window ends.
    grid = np.arange(-_MAX_NORMALIZED_FIELD, _MAX_NORMALIZED_FIELD, 0.004)[:, None]
    relative_offsets = np.geomspace(1e-9, 30, 300)[:, None]
    width = np.where(np.isfinite(high - low), high - low, norm)
    ends = [np.where(np.isfinite(end), end, 0) for end in (low, high)]
    h = np.concatenate(
        [grid * norm, *(end + side * relative_offsets * width for end in ends for side in (-1, 1))]
    )
    trial |= {
        "h": h,
        "x": h / norm,
        "field": h * trial["label"],
        "output": np.sign(h) * trial["label"],
    }
    update = np.abs(ElementwiseEvaluator(model, step, ["update"], input_names)(**trial)[0])
    is_plausible = np.abs(h) < _MAX_NORMALIZED_FIELD * norm
    is_central = is_plausible & (np.abs(h) < np.minimum(width, norm))
    peak = np.fmax.reduce(np.where(is_central, update, 0), axis=0)
    is_violation = is_plausible & ((h < low) | (h > high)) & (update > _WINDOW_TOLERANCE * peak)
    if is_violation.any():
        violations = np.where(is_violation, update, 0)
        row, column = np.unravel_index(violations.argmax(), violations.shape)
        raise BadInput(
            f"{model.rule.function.source_location}: rule {model.rule.name} gives "
            f"{update[row, column]:.3g} at h = {h[row, column]:.4g} and "
            f"q = {trial['q'][column]:.4g}, outside its window "
            f"from {low[column]:.4g} to {high[column]:.4g}; widen the window"
        )
