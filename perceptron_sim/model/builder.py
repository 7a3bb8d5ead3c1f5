"""Build a model from parameter values: derive the missing defaults, and validate the result."""

import inspect
from collections.abc import Callable, Collection, Mapping
from functools import cache
from typing import TYPE_CHECKING, cast

from .. import limits
from ..errors import BadInput
from ..parsing import Schedule
from ..user_code.function import ModelFunction
from .activation import Activation
from .activations import ACTIVATIONS
from .defaults import COMMITTEE_INITIAL_CONDITIONS, DERIVED_DEFAULTS
from .mixture import Mixture, build_mixture
from .model import Model, ParameterValues, create_parameter_view
from .parameters import ModelParameters
from .parts import PARAMETERS, PARTS
from .rule import STUDENT_INPUTS, Rule, inspect_rule
from .rules import RULES
from .sign_teacher import SIGN_TARGET
from .students import ARGMAX, REAL, SIGN, StudentType

if TYPE_CHECKING:
    from ..data.examples import PreparedData

# The distinct labels of a classification problem in sorted order, or None if there are no classes.
_Classes = tuple[float | str, ...] | None

# The values of `--teacher` and `--activation` that do not name a function g of one field.
_SYMBOLIC_NAMES_BY_ROLE = {"teacher": ("sign", "cluster", "data"), "activation": ("sign", "argmax")}
_DEFAULT_RULE_BY_STUDENT = {"sign": "logistic", "real": "gradient", "argmax": "softmax"}
_DEFAULT_SETTERS = [function for part in PARTS for function in part.default_setters]
_PER_STEP_PARAMETERS = [parameter for parameter in PARAMETERS.values() if parameter.is_per_step]


def resolve_rule(specification: str | Callable[..., object] | Rule) -> Rule:
    """Return the rule for a built-in's name, `FILE.py:FUNCTION`, a function or a `Rule`."""
    if isinstance(specification, Rule):
        return specification
    for rule in RULES.values():
        if specification is rule.function.implementation or specification == rule.name:
            return rule
    return inspect_rule(ModelFunction.from_user(specification, "rule", [*RULES]))


def resolve_activation(
    specification: str | Callable[..., object] | Activation, role: str
) -> Activation:
    """Return the activation for a built-in's name, `FILE.py:FUNCTION`, a function or itself.

    `role` is the option that has this value: `teacher` or `activation`.
    """
    if isinstance(specification, Activation):
        return specification
    symbolic_names = _SYMBOLIC_NAMES_BY_ROLE[role]
    if specification in symbolic_names:
        return _get_symbolic_activation(specification)
    if isinstance(specification, str) and specification in ACTIVATIONS:
        return ACTIVATIONS[specification]
    function = ModelFunction.from_user(specification, role, [*symbolic_names, *ACTIVATIONS])
    signature = inspect.signature(function.implementation, follow_wrapped=False)
    parameters = [*signature.parameters.values()]
    if not parameters or any(parameter.default is parameter.empty for parameter in parameters[1:]):
        raise BadInput(
            f"{function.source_location}: the {role} must be a function of one number, its field"
        )
    return Activation(function.name, function)


@cache
def _get_symbolic_activation(name: str) -> Activation:
    """Return the activation without a function g. It is cached, since they compare by identity."""
    return Activation(name)


def build_model(
    values: ParameterValues,
    explicit_names: Collection[str],
    schedules: dict[str, Schedule],
    data: "PreparedData | None",
    is_theory_only: bool,
    derived_defaults: Mapping[str, float] = {},
) -> Model:
    """Fill in the defaults that depend on other parameters, and return the validated model.

    Args:
        values: The value of every parameter. It is modified, and becomes `Model.values`. On entry
            `teacher` is an `Activation`, `activation` an `Activation` or None, and `rule` a `Rule`
            or None; they are replaced by their names.
        explicit_names: The parameters that the user specified, which no default replaces.
        schedules: The schedule of each parameter that changes during the run.
        data: The examples of `--data`, if any.
        is_theory_only: Whether the theory is requested without a simulation.
        derived_defaults: Values that override the defaults derived here, such as a learning rate
            that all points of a sweep share.

    Raises:
        BadInput: The parameters do not describe a valid model.
    """
    parameters = create_parameter_view(values)
    for set_defaults in _DEFAULT_SETTERS:
        set_defaults(parameters, explicit_names)
    teacher = cast(Activation, values["teacher"])
    activation = cast("Activation | None", values["activation"])
    rule = cast("Rule | None", values["rule"])

    mixture = _resolve_mixture(parameters, explicit_names, teacher.name == "cluster")
    classes = _get_classes(teacher, mixture, data)
    activation = activation or _get_default_activation(teacher, classes, rule)
    student = {"sign": SIGN, "argmax": ARGMAX}.get(activation.name, REAL)
    _validate_student_for_labels(teacher, student, classes, data)
    parameters.teacher_units = _resolve_teacher_unit_count(
        parameters, explicit_names, teacher, mixture
    )
    parameters.units = _resolve_unit_count(parameters, student, teacher, classes)
    if teacher.name == "sign" and student is REAL:
        teacher = SIGN_TARGET
    rule = rule or RULES[_DEFAULT_RULE_BY_STUDENT[student.name]]

    values |= {"teacher": teacher.name, "activation": activation.name, "rule": rule.name}
    if teacher.name == "cluster":
        parameters.eta = 1.0
    parameters.order = parameters.order or ("shuffled" if data else "random")
    values |= {
        name: value for name, value in activation.defaults.items() if name not in explicit_names
    }
    model = Model(
        values=values,
        schedules=schedules,
        student=student,
        teacher=teacher,
        activation=activation,
        rule=rule,
        mixture=mixture.pad_axes(parameters.teacher_units * parameters.tasks),
        data=data,
        is_theory_only=is_theory_only,
        has_n=not is_theory_only or "n" in explicit_names,
    )

    values |= {
        name: compute_default(model)
        for name, compute_default in DERIVED_DEFAULTS.items()
        if name not in explicit_names
    }
    _set_initial_conditions(model, explicit_names)
    values |= derived_defaults
    _reset_inapplicable_parameters(model)
    _validate_model(model)
    return model


def _resolve_mixture(
    parameters: ModelParameters, explicit_names: Collection[str], is_cluster_teacher: bool
) -> Mixture:
    """Return the distribution of the inputs.

    With `is_cluster_teacher` the labels of the clusters are the targets, so there must be clusters,
    and the teacher has no direction apart from theirs.
    """
    if is_cluster_teacher:
        if "eta" in explicit_names and parameters.eta not in (0, 1):
            raise BadInput(
                "with --teacher cluster the teacher is the clusters' axis, so η = 1, "
                f"not {parameters.eta:g}; drop --eta"
            )
        if not (parameters.cluster or parameters.rho or "rho" in explicit_names):
            raise BadInput(
                "--teacher cluster needs clusters; add --rho, or [[cluster]] tables in a config"
            )
    eta = None if is_cluster_teacher else parameters.eta
    return build_mixture(
        parameters.cluster, parameters.clusters, parameters.rho, eta, parameters.balance
    )


def _get_classes(teacher: Activation, mixture: Mixture, data: "PreparedData | None") -> _Classes:
    """Return the classes of the clusters or of the data, if `teacher` takes its labels from them.

    Raises:
        BadInput: The teacher is `data`, but `data` is missing or lacks two distinct labels.
    """
    if teacher.name == "cluster":
        return mixture.classes
    if teacher.name != "data":
        return None
    if data is None:
        raise BadInput("--teacher data needs a file; add --data FILE")
    if data.train.y is None:
        raise BadInput(f"{data.source} has no y_train; add it, or let a --teacher give the labels")
    if (data.train.y == data.train.y[0]).all():
        raise BadInput(f"{data.source}: y_train has a single class, {data.train.y[0].item()!r}")
    return data.classes


def _get_default_activation(
    teacher: Activation, classes: _Classes, rule: Rule | None
) -> Activation:
    """Return sign or argmax for classes, linear for a file's real labels, or else the teacher's."""
    if classes is not None:
        is_multiclass = len(classes) > 2 or (rule and rule.traits.student_type == "argmax")
        return _get_symbolic_activation("argmax" if is_multiclass else "sign")
    if teacher.name == "data":
        return ACTIVATIONS["linear"]
    if teacher.g and teacher.g.is_user_defined:
        raise BadInput(
            "a user-defined teacher needs --activation too: sign to learn its sign, "
            f"or {', '.join(ACTIVATIONS)} or FILE.py:FUNCTION to learn its value"
        )
    return teacher


def _validate_student_for_labels(
    teacher: Activation, student: StudentType, classes: _Classes, data: "PreparedData | None"
) -> None:
    """Raise `BadInput` if the output of `student` cannot represent the teacher's labels."""
    if student is REAL:
        if classes and isinstance(classes[0], str):
            raise BadInput(
                f"text labels such as {classes[0]!r} are classes, which a real-valued student "
                "cannot learn; drop --activation"
            )
        return
    if classes is None:
        if teacher.name == "data":
            raise BadInput(
                "the file's labels are real numbers, not classes; use --activation linear"
            )
        if student is ARGMAX:
            raise BadInput(
                "an argmax student needs classes; use --teacher cluster, as psim multiclass does"
            )
        return
    if len(classes) == 1:
        raise BadInput("all clusters have the same label; give them at least two different labels")
    if len(classes) > limits.MAX_UNITS:
        raise BadInput(
            f"there are {len(classes):,} classes, and the limit is {limits.MAX_UNITS}; "
            "if the labels are regression targets, use --activation linear"
        )
    if data and data.test_only_labels:
        raise BadInput(
            f"{data.source}: y_test has the class {data.test_only_labels[0]!r}, which y_train "
            "lacks; use the same classes in both, or use --activation linear if the labels are "
            "regression targets"
        )
    if student is SIGN and len(classes) > 2:
        raise BadInput(
            f"a sign student distinguishes two classes, not {len(classes)}; use --activation argmax"
        )


def _resolve_teacher_unit_count(
    parameters: ModelParameters,
    explicit_names: Collection[str],
    teacher: Activation,
    mixture: Mixture,
) -> int:
    """Return the number M of teacher units, which is fixed for `sign`, `cluster` and `data`."""
    fixed_counts = {"sign": 1, "cluster": mixture.axis_count, "data": 0}
    unit_count = fixed_counts.get(teacher.name, parameters.teacher_units)
    if unit_count != parameters.teacher_units and "teacher_units" in explicit_names:
        noun = "unit" if unit_count == 1 else "units"
        raise BadInput(
            f"teacher {teacher.name} has {unit_count} {noun} here, not {parameters.teacher_units}; "
            "drop --teacher-units, or choose a teacher such as erf"
        )
    return unit_count


def _resolve_unit_count(
    parameters: ModelParameters, student: StudentType, teacher: Activation, classes: _Classes
) -> int:
    """Return the number K of student units. `parameters.units` is None if it was not specified.

    A sign student has one unit, and an argmax student one per class. A real-valued student defaults
    to the teacher's number.
    """
    if student is REAL:
        return parameters.units or (parameters.teacher_units if teacher.g else 1)
    unit_count = len(classes or ()) if student is ARGMAX else 1
    if parameters.units not in (None, unit_count):
        expected = "one unit" if student is SIGN else f"a unit for each of the {unit_count} classes"
        raise BadInput(
            f"with activation {student.name} the student has {expected}, not {parameters.units}; "
            "drop --units, or choose an activation such as erf"
        )
    return unit_count


def _set_initial_conditions(model: Model, explicit_names: Collection[str]) -> None:
    """Set the defaults of q0 and r0 in `model`, so that the student can leave its initial state."""
    parameters = model.parameters
    is_committee = model.student is REAL and min(parameters.units, parameters.teacher_units) > 1
    has_initial_conditions = any(
        name in explicit_names or model.values[name] for name in COMMITTEE_INITIAL_CONDITIONS
    )
    if is_committee and not has_initial_conditions:
        model.values.update(COMMITTEE_INITIAL_CONDITIONS)
    if "q0" not in explicit_names:
        if model.rule.traits.q0 is not None:
            parameters.q0 = float(model.rule.traits.q0)
        else:
            parameters.q0 = float(parameters.q0) or (1.0 if model.nonzero_init_reason else 0.0)
    if not parameters.q0 and "r0" not in explicit_names:
        parameters.r0 = 0.0


def _reset_inapplicable_parameters(model: Model) -> None:
    """Reset each parameter that has no effect, so that equivalent models have equal values."""
    for name, parameter in PARAMETERS.items():
        if not parameter.is_applicable(model):
            model.values[name] = parameter.default
            if name in model.schedules:
                model.schedules = model.schedules.copy()  # other models may share the original
                del model.schedules[name]


def _validate_model(model: Model) -> None:
    """Raise `BadInput` if the rule, an active part or N is incompatible with `model`."""
    _validate_rule(model)
    # Parts with teacher scalars define the teacher's geometry, which other validators read.
    for part in sorted(model.parts, key=lambda part: not part.teacher_scalars):
        for validate in part.validators:
            validate(model)
    if model.is_discrete and not model.has_n:
        raise BadInput("the theory of batches and of momentum depends on N; add --n")
    if not model.is_theory_only:
        _validate_input_dimension(model)
    if model.is_discrete or not model.is_theory_only:
        _validate_per_step_parameters(model)


def _validate_rule(model: Model) -> None:
    """Raise `BadInput` if the rule is for another type of student, or reads an undefined r."""
    rule, student_type = model.rule, model.student.name
    unavailable_inputs = [
        name
        for required_type, names in STUDENT_INPUTS.items()
        if required_type != student_type
        for name in names
        if rule.reads_any(name)
    ]
    if (
        rule.traits.student_type not in (None, student_type)
        or unavailable_inputs
        or (rule.window and student_type != "sign")
    ):
        compatible_rules = [
            name for name, builtin in RULES.items() if builtin.traits.student_type == student_type
        ]
        detail = ""
        if unavailable_inputs and rule.function.is_user_defined:
            detail = f", which has no {unavailable_inputs[0]}"
        raise BadInput(
            f"rule {rule.name} is not for a student with activation {model.activation.name}"
            f"{detail}; use --rule {' or '.join(compatible_rules)}, or another --activation"
        )
    if rule.reads_any("r", "one_minus_r2") and model.parameters.teacher_units != 1:
        raise BadInput(
            f"rule {rule.name} reads r, which needs one teacher unit, "
            f"not {model.parameters.teacher_units}; use a rule such as logistic"
        )


def _validate_input_dimension(model: Model) -> None:
    """Raise `BadInput` if N is too small for the axes and orthogonal initial student units."""
    n, unit_count = model.parameters.n, model.parameters.units
    min_n = model.axis_count + unit_count + 1
    # A file's examples need no spare dimension, and units that start at J = 0 need none either.
    if model.data and n >= model.axis_count + (unit_count if model.initial_q else 0):
        return
    if n < min_n:
        raise BadInput(
            f"these units and clusters need N ≥ {min_n}, got N = {n}; raise --n, or use fewer"
        )


def _validate_per_step_parameters(model: Model) -> None:
    """Raise `BadInput` if a parameter with `is_per_step` reaches N/batch at any α."""
    n, batch = model.parameters.n, model.parameters.batch
    for parameter in _PER_STEP_PARAMETERS:
        max_value = max(model.get_schedule_values(parameter.name))
        if batch * max_value >= n and parameter.is_applicable(model):
            limit, fraction = ("N/b", "b/N") if batch > 1 else ("N", "1/N")
            raise BadInput(
                f"--{parameter.name.replace('_', '-')} must be below {limit} = {n / batch:.10g}, "
                f"since each step applies {fraction} of it; got {max_value:.10g}"
            )
