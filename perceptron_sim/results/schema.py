"""The names of the dimensions, datasets and attributes of a result, and their descriptions."""

from collections.abc import Iterable
from typing import NamedTuple

from ..errors import BadInput
from ..model.model import Model
from ..model.parts import PARAMETERS, PARTS

FORMAT_VERSION = 3
# A result without any of these names is written as format 2, which is otherwise identical.
FORMAT_3_NAMES = ("eps_task", "task", "passage", "condition")


class Observable(NamedTuple):
    """A quantity that is recorded for each student.

    Attributes:
        description: The text of the attribute `long_name`.
        symbol: The TeX symbol for plots.
        dimensions: The dimensions after `alpha`. A quantity of each unit also has `unit` in a
            model with several units, which `get_observables` adds.
    """

    description: str
    symbol: str
    dimensions: tuple[str, ...] = ()


OBSERVABLES = {
    "eps_g": Observable("generalization error", r"\epsilon_g"),
    "eps_p": Observable("prediction error", r"\epsilon_p"),
    "eps_t": Observable("training error", r"\epsilon_t"),
    "eps_task": Observable("generalization error on each task", r"\epsilon_g", ("task",)),
    "eps_averaged": Observable("generalization error of the averaged student", r"\bar\epsilon_g"),
    "eps_gap": Observable(
        "generalization error less its N -> infinity form at the same overlaps", r"\Delta\epsilon_g"
    ),
    "passage": Observable(
        "alpha at which a condition is first met", r"\alpha_\mathrm{passage}", ("condition",)
    ),
    "r": Observable("overlap of student and teacher, J.B/(N sqrt(Q))", "r"),
    "q": Observable("squared norm of the student, J.J/N", "Q"),
    "overlap_teacher": Observable("J_k.B_m/N", "R", ("unit", "teacher_unit")),
    "overlap_student": Observable("J_k.J_l/N", "Q", ("unit", "other_unit")),
    "d": Observable("overlap of student and cluster axis, J.C/(N sqrt(Q))", "D"),
    "bias": Observable("bias of the student", r"\theta"),
    **{
        state.output_name: Observable(state.description, state.symbol)
        for part in PARTS
        for state in part.states
        if state.output_name
    },
}
OBSERVABLES |= {
    name: Observable(f"generalization error recorded by part {part.name}", "")
    for part in PARTS
    for name in part.auxiliary_errors
    if name not in OBSERVABLES
}
# The observables of `Part.add_observable`. Their names are reserved only where they are recorded.
_DERIVED_OBSERVABLES = {
    name: Observable(observable.description, observable.symbol)
    for part in PARTS
    for name, observable in part.observables.items()
    if name not in OBSERVABLES
}
OBSERVABLES |= _DERIVED_OBSERVABLES
# The suffixes of the datasets that have no dimension `student`, as in eps_g_mean.
STATISTICS = {"mean": "mean over students", "sem": "standard error", "theory": "theory"}
# All dimensions other than the swept options, in their canonical order.
DIMENSIONS = {
    "point": "index of the point in the whole sweep, its last option running fastest",
    "student": "index of the student",
    "alpha": "examples seen, over N",
    "unit": "index of the student's unit",
    "teacher_unit": "index of the teacher's unit",
    "other_unit": "index of the student's unit",
    "task": "index of the task",
    "condition": "index of the condition, in the attribute `conditions`",
    "component": "index of the component",
}
# The variables that are neither observables nor parameters.
_AUXILIARY_VARIABLES = {
    "examples": "examples seen",
    "eps_g_theory_error": "estimated error of the theory's generalization error",
    "teacher": "teacher vector B at the end",
    "weights": "student vector J at the end",
    "student_seed": "seed of the run that the student comes from",
    "student_index": "index of the student under its own seed",
    "students": "number of students",
    "error_method": "whether errors were computed from the overlaps, or counted",
    "failed_at": "alpha from which on the simulation is NaN",
    "failure": "why the simulation failed",
    "theory_failure": "why the theory is NaN",
    "theory_omission": "why some values of the theory are left out",
    "theory_holds_until": "alpha at which amplified fluctuations take the students off the theory",
}
# The attributes that are not parameters.
METADATA_ATTRIBUTES = (
    "psim_format",
    "spec",
    "scenario",
    "engine",
    "seed",
    "shard",
    "shard_runs",
    "model_hash",
    "rule_source",
    "teacher_source",
    "activation_source",
    "rule_hash",
    "data_hash",
    "checksum",
    "input_mean",
    "input_scale",
    "classes",
    "derived",
    "conditions",
    "merged_from",
    "merge_command",
    "command",
    "cpu",
    "gpu",
    "threads",
    "start_time",
    "duration",
    *(f"{package}_version" for package in ("psim", "python", "numpy", "numba", "scipy", "h5py")),
)
# HDF5 has no checksums for strings, so the attribute `checksum` covers those that psim relies on.
CHECKSUMMED_ATTRIBUTES = (
    "spec",
    "seed",
    "model_hash",
    "rule_hash",
    "rule_source",
    "teacher_source",
    "activation_source",
)
# The columns of `Result.table` that describe a point's run rather than its model.
NON_MODEL_COLUMNS = (
    "students",
    "error_method",
    "failed_at",
    "failure",
    "theory_failure",
    "theory_omission",
    "theory_holds_until",
)


def get_observables(model: Model, as_matrices: bool) -> dict[str, tuple[str, ...]]:
    """Return the observables that `model` records, each with its dimensions after `alpha`.

    With `as_matrices`, the overlaps are `overlap_teacher` and `overlap_student`, not `r` and `q`.
    """
    names = ["eps_g", "eps_p"]
    if model.stores_examples:
        names.append("eps_t")
    names.extend(model.auxiliary_errors)
    if model.parameters.teacher_units > 0:
        names.append("overlap_teacher" if as_matrices else "r")
    names.append("overlap_student" if as_matrices else "q")
    for name in model.derived_observables:
        if name not in _DERIVED_OBSERVABLES or name in PARAMETERS or is_reserved_name(name):
            raise BadInput(
                f"a part's observable is called {name}, which is already the name of a parameter, "
                "dataset or attribute; rename its function"
            )
        names.append(name)
    observables = {name: OBSERVABLES[name].dimensions for name in names}
    observables |= {name: _get_error_dimensions(model, name) for name in model.auxiliary_errors}

    per_unit_names = []
    if model.mixture.is_mirror_pair:
        per_unit_names.append("d")
    if model.step.has_name("bias_rate"):
        per_unit_names.append("bias")
    per_unit_names += [state.output_name for state in model.step.states if state.output_name]
    unit_dimensions = ("unit",) if model.parameters.units > 1 else ()
    return observables | dict.fromkeys(per_unit_names, unit_dimensions)


def _get_error_dimensions(model: Model, name: str) -> tuple[str, ...]:
    """Return the dimensions after alpha of an error that a part adds with `add_auxiliary_error`."""
    import numpy as np  # Parsing the options imports this module, and must not load NumPy.

    transforms = model.auxiliary_errors[name](model, np.zeros(1))
    if not isinstance(transforms, list):
        return ()
    if len(transforms) != model.parameters.tasks:
        raise BadInput(
            f"{name} returns a list of {len(transforms)} transforms, expected a single one or "
            f"one for each of the {model.parameters.tasks} tasks"
        )
    return ("task",)


def get_scalar_observables(model: Model, as_matrices: bool) -> list[str]:
    """Return the observables of `model` that are a single number for each student and α."""
    observables = get_observables(model, as_matrices)
    return [name for name, dimensions in observables.items() if not dimensions]


def split_dataset_name(name: str) -> tuple[str, str]:
    """Return the observable and the statistic in `name`: ("q", "mean") for q_mean, or ("q", "")."""
    observable, _, statistic = name.rpartition("_")
    return (observable, statistic) if statistic in STATISTICS else (name, "")


def list_observables(dataset_names: Iterable[str]) -> list[str]:
    """Return the observables that have a mean, a standard error or a theory in `dataset_names`."""
    split_names = map(split_dataset_name, dataset_names)
    return list(dict.fromkeys(observable for observable, statistic in split_names if statistic))


def is_reserved_name(name: str) -> bool:
    """Return whether every result reserves `name`, so that a user's rule cannot use it.

    The names that format 3 added and those of the parts' derived observables are reserved only in
    the models that record them, so that existing rules remain valid.
    """
    if name in (*FORMAT_3_NAMES, "heads", "eps_averaged", "conditions"):
        return False
    is_observable = split_dataset_name(name)[0] in OBSERVABLES.keys() - _DERIVED_OBSERVABLES
    return is_observable or name in (*DIMENSIONS, *_AUXILIARY_VARIABLES, *METADATA_ATTRIBUTES)


def get_long_name(name: str, is_dataset: bool) -> str:
    """Return the description of the variable `name`, for its attribute `long_name`.

    `is_dataset` distinguishes an array of `Result.datasets` from a parameter of the same name,
    such as the teacher vector from the option `teacher`.
    """
    if name in DIMENSIONS:
        return DIMENSIONS[name]
    if name in _AUXILIARY_VARIABLES and (is_dataset or name != "teacher"):
        return _AUXILIARY_VARIABLES[name]
    if is_dataset:
        observable, statistic = split_dataset_name(name)
        if observable in OBSERVABLES:
            description = OBSERVABLES[observable].description
        else:
            description = f"state {observable} of the rule"
        return f"{description}: {STATISTICS[statistic]}" if statistic else description
    if name.endswith("_schedule"):
        return f"{name.removesuffix('_schedule')} from each alpha on"
    return f"option {name}" if name in PARAMETERS else f"parameter {name} of the rule"
