"""The quantities of one learning step of a model, as the engines and the theory see them.

Every quantity is defined by functions whose argument names are other quantities.
`StepGraph.compose_function` joins the definitions that a caller needs into one call sequence,
which can be interpreted or linked. A quantity that depends on parameters alone is a *constant*,
and is evaluated once for each stage of the schedule instead of in every step.

definitions.py collects the definitions, part_validation.py checks them, dependency_graph.py
traverses them, and step_functions.py generates code from them.
"""

import operator
from collections.abc import Callable, Iterable, Mapping, Sequence
from functools import cache, cached_property, reduce

from ..hashing import compute_digest
from ..jit.composition import CallSequence, FloatSequence, RecordParameter
from .activation import Activation
from .definitions import collect_declared_states, collect_definitions, format_task_state_name
from .dependency_graph import DependencyGraph
from .effects import Effect
from .part import WEIGHTS, Part, StateVariable
from .parts import PARAMETERS
from .rule import USER_PREFIX, Rule
from .step_functions import PythonEvaluator, build_kernel_function, build_mapping_function
from .students import StudentType

ComposedFunction = CallSequence[FloatSequence]
# A function of a composed function's context that reads a quantity from a kernel's memory. It may
# be a `functools.partial` that binds leading integers, but no keywords.
Supplier = Callable[..., float]
QuantitySuppliers = Mapping[str, Supplier]
# The usual context: a kernel's state record, a unit and a lane.
LANE_CONTEXT: Mapping[str, type] = {"state": RecordParameter, "k": int, "i": int}

# The constants that kernels read directly, because they affect the geometry or the distribution of
# the label. Each is a field of the state record, while all others share its array `constants`.
NAMED_CONSTANTS = (
    "lam",
    "sigma",
    "omega",
    "omega_sine",
    "drift",
    "drift_cosine",
    "drift_sine",
    "bias_rate",
    "units",
)
# With these effects a scale-free rule remains scale-free, so J may be rescaled at any step.
# Second-layer weights are excluded because they need a real-valued student, whose output depends on
# the norm of J. An undeclared effect might depend on that norm too.
_SCALE_FREE_EFFECTS = (
    Effect.CLUSTERED_INPUTS
    | Effect.ANISOTROPY
    | Effect.REUSED_EXAMPLES
    | Effect.TEACHER_FIELD_NOISE
    | Effect.TARGET_NOISE
    | Effect.TEACHER_DRIFT
    | Effect.TEACHER_SWITCHES
    | Effect.WEIGHTED_TEACHER_UNITS
    | Effect.EXPLICIT_INITIAL_OVERLAPS
    | Effect.LEARNT_BIAS
    | Effect.WEIGHT_DECAY
    | Effect.NORMALIZATION
    | Effect.BATCHES
    | Effect.LINEAR_AUXILIARY_VECTORS
)


class StepGraph(DependencyGraph):
    """The quantities, vectors and state variables of a step, independent of parameter values.

    If `rule` is None, the graph describes no learning and serves only to evaluate a student.
    """

    def __init__(
        self,
        student: StudentType,
        teacher: Activation,
        activation: Activation,
        rule: Rule | None,
        parts: Iterable[Part],
        task_count: int = 1,
    ) -> None:
        self.student = student
        self.teacher = teacher
        self.activation = activation
        self.rule = rule
        # The always active parts come first, so that the others refine their definitions.
        self.parts = sorted(parts, key=lambda part: not part.is_always_active)
        self.parameter_names = {
            parameter.name for part in self.parts for parameter in part.parameters
        }
        self.derived_constant_names = {
            name for part in self.parts for name in part.derived_constants
        }
        self.teacher_scalars = {
            name: function for part in self.parts for name, function in part.teacher_scalars.items()
        }
        self.learned_scalars = [part.learned_scalar for part in self.parts if part.learned_scalar]
        self.auxiliary_vectors = sorted(
            (part.vector for part in self.parts if part.vector),
            key=lambda vector: not vector.shares_weights_update,
        )
        defining_parts = [student.part, *self.parts]
        super().__init__(
            collect_definitions(teacher, activation, rule, defining_parts, self.learned_scalars)
        )
        self.states = self._select_states()
        self.states += [
            StateVariable(format_task_state_name(state.name, task_offset), state.get_initial_value)
            for state in self.states
            if state.is_per_task
            for task_offset in range(1, task_count)
        ]

    def __repr__(self) -> str:
        return self.cache_key

    def _select_states(self) -> list[StateVariable]:
        """Return the declared state variables that a unit must carry for the current task.

        A learning step omits only those that have `is_omitted_if_unused` and are not read. Without
        a rule, a unit needs only those on which `output` depends.
        """
        states = collect_declared_states(self.rule, self.parts, self.learned_scalars)
        if not self.rule:
            return [state for state in states if self.reads_any(state.name, outputs=["output"])]
        required_names = [state.name for state in states if not state.is_omitted_if_unused]
        outputs = (
            "update",
            *self.update_names,
            *(f"{name}_change" for name in required_names),
            *self.mixing_names,
            "rescaling",
            "window_low",
        )
        used_names = {*required_names, *self.collect_dependencies(outputs)}
        return [state for state in states if state.name in used_names]

    @cached_property
    def cache_key(self) -> str:
        """A hash that identifies this step's kernels within one process."""
        code = [
            (name, definition.function.cache_key, definition.arguments, definition.results)
            for name, definitions in self.definitions.items()
            for definition in definitions
        ]
        named_constants = [name for name in NAMED_CONSTANTS if self.has_name(name)]
        is_rule_scale_free = bool(self.rule and self.rule.traits.scale_free)
        return compute_digest(
            (code, named_constants, self.auxiliary_vectors, self.scalar_names, is_rule_scale_free)
        )

    # Names

    def has_name(self, name: str) -> bool:
        """Return whether `name` is a defined quantity, or a parameter or constant of a part."""
        return (
            name in self.definitions
            or name in self.parameter_names
            or name in self.derived_constant_names
        )

    @property
    def noisy_label_name(self) -> str:
        """The quantity that is saved as the label of a stored example. It includes the noise."""
        return "noisy_class" if self.has_name("noisy_class") else "label"

    @cached_property
    def vector_names(self) -> tuple[str, ...]:
        """The names of a unit's vectors: J, then the other active ones, then the passive ones."""
        return WEIGHTS, *(vector.name for vector in self.auxiliary_vectors)

    @cached_property
    def active_vector_count(self) -> int:
        """The number of *active* vectors, which receive `weights_update`. Others are *passive*."""
        return self.update_names.count(self.update_names[0])

    @cached_property
    def update_names(self) -> tuple[str, ...]:
        """For each of `vector_names`, the quantity that multiplies ξ/√N in its step."""
        prefixes = (
            WEIGHTS if vector.shares_weights_update else vector.name
            for vector in self.auxiliary_vectors
        )
        return tuple(f"{prefix}_update" for prefix in (WEIGHTS, *prefixes))

    @cached_property
    def mixing_names(self) -> tuple[str, ...]:
        """The coefficients `V_from_U` with which vector U is added to V, in row-major order."""
        return tuple(
            f"{destination}_from_{source}"
            for destination in self.vector_names
            for source in self.vector_names
        )

    @cached_property
    def scalar_names(self) -> tuple[str, ...]:
        """The names of a unit's scalars: its bias, and then its state variables."""
        return "bias", *(state.name for state in self.states)

    @cached_property
    def state_change_names(self) -> tuple[str, ...]:
        """For each of `states`, the quantity that is its derivative with respect to α."""
        return tuple(f"{state.name}_change" for state in self.states)

    @cached_property
    def learning_quantities(self) -> tuple[str, ...]:
        """All quantities by which a step changes a student."""
        return (
            "update",
            *self.update_names,
            "bias_change",
            *self.state_change_names,
            *self.mixing_names,
            "rescaling",
        )

    # Dependencies

    def reads_any(
        self, *names: str, outputs: Iterable[str] = (), stop_at: Iterable[str] = ()
    ) -> bool:
        """Return whether the quantities `outputs` depend on any of `names`.

        An empty `outputs` stands for `learning_quantities`. A dependency that exists only through
        a quantity in `stop_at` does not count.
        """
        output_names = tuple(outputs) or self.learning_quantities
        return not self.collect_dependencies(output_names, frozenset(stop_at)).isdisjoint(names)

    def get_contributing_parts(self, *quantities: str) -> set[str]:
        """Return the names of the `parts` that define any of `quantities` or their dependencies."""
        part_names = {
            definition.part_name
            for name in self.collect_dependencies(quantities)
            for definition in self.definitions.get(name, ())
        }
        # The definitions of the activations and of the rule have an empty `part_name`.
        return part_names - {"", self.student.name}

    def get_effects_on(self, *quantities: str) -> Effect:
        """Return the effects of all parts on which any of `quantities` depends."""
        part_names = self.get_contributing_parts(*quantities)
        effects = (part.effects for part in self.parts if part.name in part_names)
        return reduce(operator.or_, effects, Effect.NONE)

    @cached_property
    def reads_auxiliary_fields(self) -> bool:
        """Whether learning depends on the field V·ξ/√N of an auxiliary vector V."""
        return self.reads_any(*(f"{name}_field" for name in self.vector_names[1:]))

    @cached_property
    def has_feedback(self) -> bool:
        """Whether a passive vector may affect the active vectors, such as J."""
        active_names = self.vector_names[: self.active_vector_count]
        passive_names = self.vector_names[self.active_vector_count :]
        mixes_into_active = any(
            self.has_name(f"{destination}_from_{source}")
            for destination in active_names
            for source in passive_names
        )
        return mixes_into_active or self.reads_auxiliary_fields

    # Scale invariance

    @cached_property
    def is_scale_free(self) -> bool:
        """Whether multiplying the student by a factor multiplies all its later states by it too."""
        is_rule_scale_free = bool(self.rule and self.rule.traits.scale_free)
        are_parts_scale_free = all(part.effects in _SCALE_FREE_EFFECTS for part in self.parts)
        return is_rule_scale_free and self.student.name == "sign" and are_parts_scale_free

    @cached_property
    def scalar_scaling_groups(self) -> tuple[str, ...]:
        """For each of `scalar_names`, the vectors with which it is rescaled.

        The value is "active" or "passive" (see `active_vector_count`), or "" if the scalar is
        independent of the scale. The bias is rescaled with J.
        """
        groups = {
            name: "active" if index < self.active_vector_count else "passive"
            for index, name in enumerate(self.vector_names)
        }
        return "active", *(groups.get(state.scales_with, "") for state in self.states)

    # Constants

    @cache  # noqa: B019
    def is_constant(self, name: str) -> bool:
        """Return whether `name` depends on parameters alone, and is the same for all units."""
        if name not in self.definitions:
            return self._is_constant_leaf(name)
        return all(
            len(definition.results) == 1
            # A rule always runs in the kernel, even if its value is constant as that of Hebb's
            # rule is, so that built-in and user-defined rules are treated alike.
            and not (self.rule and definition.function is self.rule.function)
            and all(
                argument == name or self.is_constant(argument)
                for argument in definition.arguments.values()
            )
            for definition in self.definitions[name]
        )

    def _is_constant_leaf(self, name: str) -> bool:
        """Return whether `name` is a parameter or a derived constant that all units share."""
        if name in self.scalar_names or name in self.teacher_scalars:
            return False
        rule_parameters = self.rule.parameter_defaults if self.rule else ()
        is_rule_parameter = any(name == USER_PREFIX + parameter for parameter in rule_parameters)
        return name in PARAMETERS or name in self.derived_constant_names or is_rule_parameter

    @cached_property
    def constant_names(self) -> tuple[str, ...]:
        """The constants that a kernel reads, directly or through non-constant quantities."""
        read_names = [*NAMED_CONSTANTS, *self.learning_quantities]
        for name, definitions in self.definitions.items():
            if not self.is_constant(name):
                for definition in definitions:
                    read_names += definition.arguments.values()
        return tuple(dict.fromkeys(filter(self.is_constant, read_names)))

    @cached_property
    def packed_constant_names(self) -> tuple[str, ...]:
        """The constants in the state record's array `constants`: all but `NAMED_CONSTANTS`."""
        return tuple(name for name in self.constant_names if name not in NAMED_CONSTANTS)

    # Code generation

    @cache  # noqa: B019
    def build_python_evaluator(
        self, *output_names: str, inputs: tuple[str, ...] = ()
    ) -> PythonEvaluator:
        """Return an interpreted function that computes `output_names` as a tuple from a mapping.

        The mapping must contain each name that the outputs depend on and that has no definition,
        such as the parameters. The quantities in `inputs` are also read from it, instead of being
        computed from their definitions.
        """
        return build_mapping_function(self, output_names, inputs)

    def compose_function(
        self,
        output_names: Sequence[str],
        input_names: Sequence[str] = (),
        suppliers: QuantitySuppliers | None = None,
        context: Mapping[str, type] = LANE_CONTEXT,
    ) -> ComposedFunction:
        """Return a function that computes quantities inside a kernel.

        Its signature is `(state, k, i, *inputs)`, for unit `k` in lane `i` of the record `state`,
        from which it reads constants, state variables and teacher scalars.

        Args:
            output_names: The quantities that the function returns, as a sequence. Any of
                `learning_quantities` that has no definition is 0.
            input_names: The quantities that the caller passes as `inputs`.
            suppliers: Functions of the context that provide other quantities. Each is called only
                if an output depends on it.
            context: The types of the parameters before `inputs`, from `state`, `k` and `i` on.

        Raises:
            BadInput: A definition reads a name that none of these sources provides.
        """
        return build_kernel_function(self, output_names, input_names, suppliers or {}, context)
