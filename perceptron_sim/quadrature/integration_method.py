"""The choice of integrals for a single unit's averages, and the record on which they operate."""

import math
from typing import Annotated, ClassVar, NamedTuple

import numpy as np

from ..errors import PsimError
from ..jit.records import Float64Buffer, Row
from ..kernels.elementwise import ElementwiseEvaluator
from ..kernels.lanes import KernelShape, LaneGroups, LaneRecord
from ..kernels.user_functions import sample_trial_arguments
from ..model.effects import Effect
from ..model.model import Model
from ..model.step import ComposedFunction, StepGraph
from .clenshaw_curtis import MAX_BREAKPOINTS, NODE_COUNT, QuadratureWorkspace
from .losses import LossEvaluator

# The rows of the integrands: the update δ times 1, times the student's field, times the teacher's
# field and times δ, followed by the change of each state variable.
MEAN_ROW, STUDENT_MOMENT_ROW, TEACHER_MOMENT_ROW, SQUARE_ROW, FIRST_CHANGE_ROW = range(5)
# Indices into the outputs of `UnitFunctions.compute_update`.
UPDATE_OUTPUT, FIRST_CHANGE_OUTPUT = range(2)
# The inputs of `UnitFunctions.compute_update`, in the order of `get_update_inputs`.
_UPDATE_INPUT_NAMES = (
    "label",
    "field",
    "q",
    "inverse_norm",
    "overlap",
    "orthogonal_norm2",
    "norm_gap",
    "alpha",
    "output_tie_bit",
)

# These effects are known to leave the update of the rule `gradient` affine in the label. The others
# are not known to, so with any of them the update is tested numerically.
_LINEAR_GRADIENT_EFFECTS = (
    Effect.CLUSTERED_INPUTS
    | Effect.ANISOTROPY
    | Effect.TARGET_NOISE
    | Effect.TEACHER_DRIFT
    | Effect.LEARNT_BIAS
    | Effect.WEIGHT_DECAY
    | Effect.NORMALIZATION
)
# That test uses this many random examples with α up to _LINEARITY_MAX_ALPHA. Their labels are
# scaled over _LINEARITY_LABEL_SCALES, to reveal clipping at small and at large labels.
_LINEARITY_TRIAL_COUNT = 2000
_LINEARITY_MAX_ALPHA = 100.0
_LINEARITY_LABEL_SCALES = (0.01, 30)
# The largest relative second difference in the label that counts as rounding error.
_LINEARITY_TOLERANCE = 1e-9

# Relative tolerances of the outer integral. Sums of Φ are cheap, so they get the tightest. The
# error of an ODE's right-hand side accumulates, whereas a loss is needed only to 0.1%.
_CDF_SUM_TOLERANCE = 1e-10
_UPDATE_TOLERANCE = 1e-8
_LOSS_TOLERANCE = 1e-6
# A third nested integral multiplies the cost of each node, so it relaxes them by this factor.
_NOISE_TOLERANCE_FACTOR = 100
# Otherwise the inner integral is this much more accurate, so that its error looks smooth outside.
_INNER_TOLERANCE_RATIO = 10
# The standard deviations by which the range of integration grows with √degree of a polynomial.
_RANGE_SIGMAS_PER_ROOT_DEGREE = 3
# This leaves half of the breakpoints for the features of the rule.
_MAX_TEACHER_DISCONTINUITIES = MAX_BREAKPOINTS // 2


class IntegrationMethod(NamedTuple):
    """The simplifications that a model permits."""

    is_sign_student: bool
    # The target is the teacher's field, so target noise only widens that field.
    has_linear_target: bool
    # A label's probability is a sum of Φ, so it needs no inner integral.
    uses_cdf_sum: bool
    # The update is affine in the label, so two values average it exactly over a normal label.
    is_affine: bool
    # The update is also analytic in the teacher's field, so Gauss-Hermite quadrature suffices.
    is_smooth: bool
    has_weight_noise: bool
    has_target_noise: bool
    # The rule is user-defined, so it is scanned for narrow features.
    scans_rule: bool
    # The loss is integrated instead of the update, which gives the errors.
    integrates_loss: bool
    # The standard deviations that are added to the range, for a polynomial's heavy tails.
    extra_range: float

    @property
    def adds_noise(self) -> bool:
        """Whether a real label's noise must be averaged separately from the teacher's field."""
        return self.has_target_noise and not (self.is_sign_student or self.has_linear_target)

    @property
    def integrates_noise(self) -> bool:
        """Whether the average over a real label's noise needs a third nested integral."""
        return self.adds_noise and not self.is_affine

    @property
    def tolerance(self) -> float:
        """The relative tolerance of the outer integral, over the student's field."""
        if self.uses_cdf_sum:
            tolerance = _CDF_SUM_TOLERANCE
        else:
            tolerance = _LOSS_TOLERANCE if self.integrates_loss else _UPDATE_TOLERANCE
        return _NOISE_TOLERANCE_FACTOR * tolerance if self.integrates_noise else tolerance

    @property
    def inner_tolerance(self) -> float:
        """The relative tolerance of the inner integral, over the teacher's field."""
        return self.tolerance if self.integrates_noise else self.tolerance / _INNER_TOLERANCE_RATIO


def select_integration_method(model: Model, integrates_loss: bool = False) -> IntegrationMethod:
    """Return the method for the theory of `model` or, if `integrates_loss`, for its errors."""
    is_sign_student = model.student.name == "sign"
    has_target_noise = model.step.has_name("sigma") and (is_sign_student or not integrates_loss)
    has_fixed_discontinuities = model.has_unmodified_units or not (
        model.has_labelled_inputs or len(model.stage_alphas) > 1
    )
    uses_cdf_sum = (
        is_sign_student
        and has_fixed_discontinuities
        and not integrates_loss
        and (model.has_linear_target or not has_target_noise)
    )
    form = model.teacher.closed_form
    is_analytic = bool(model.teacher.polynomial_coefficients or (form and form.softness != 0))
    is_affine = not (is_sign_student or integrates_loss) and _is_linear_in_label(model)
    return IntegrationMethod(
        is_sign_student=is_sign_student,
        has_linear_target=model.has_linear_target and not integrates_loss,
        uses_cdf_sum=uses_cdf_sum,
        is_affine=is_affine,
        is_smooth=is_affine and model.has_unmodified_units and is_analytic,
        has_weight_noise=model.step.has_name("omega") and not integrates_loss,
        has_target_noise=has_target_noise,
        scans_rule=model.rule.function.is_user_defined and not integrates_loss,
        integrates_loss=integrates_loss,
        extra_range=compute_extra_range(model),
    )


def compute_extra_range(model: Model) -> float:
    """Return the standard deviations to add to the integration range for polynomial units.

    The higher the degree, the larger the fields that dominate ⟨δ²⟩. Up to degree 2 this is 0.
    """
    degree = max(model.teacher.degree, model.activation.degree, 2)
    return _RANGE_SIGMAS_PER_ROOT_DEGREE * (math.sqrt(degree) - math.sqrt(2))


def _is_linear_in_label(model: Model) -> bool:
    """Return whether the update and the state changes are affine functions of the label.

    Unless that is known, their second differences are tested on random examples.
    """
    if model.rule.name == "gradient" and model.has_only_effects(_LINEAR_GRADIENT_EFFECTS):
        return True
    inputs = sample_trial_arguments([model], _LINEARITY_MAX_ALPHA, _LINEARITY_TRIAL_COUNT)
    labels = inputs["label"] * np.geomspace(*_LINEARITY_LABEL_SCALES, _LINEARITY_TRIAL_COUNT)
    inputs["label"] = labels + np.array([[-1.0], [0.0], [1.0]])
    output_names = ("update", *model.step.state_change_names)
    evaluate = ElementwiseEvaluator(model, model.step, output_names, [*inputs])
    low, middle, high = np.moveaxis(evaluate(**inputs), 1, 0)
    second_difference = np.abs(low + high - 2 * middle)
    return bool((second_difference <= _LINEARITY_TOLERANCE * (abs(low) + abs(high))).all())


class UnitFunctions(NamedTuple):
    """The functions of the model's step that the integrands call."""

    # Maps the teacher's field and the cluster's label to (target,).
    compute_target: ComposedFunction
    # Maps _UPDATE_INPUT_NAMES to (update, *state changes), or to (loss,) if `integrates_loss`.
    compute_update: ComposedFunction


def compose_unit_functions(step: StepGraph, method: IntegrationMethod) -> UnitFunctions:
    """Return the functions of `step` that the integrands of `method` call."""
    compute_target = step.compose_function(["target"], ("noisy_teacher_field", "input_label"))
    if not method.integrates_loss:
        output_names = ("update", *step.state_change_names)
        compute_update = step.compose_function(output_names, _UPDATE_INPUT_NAMES)
        return UnitFunctions(compute_target, compute_update)
    prediction_name = "field" if method.is_sign_student else "output"
    compute_loss = _compute_sign_loss if method.is_sign_student else _compute_squared_loss
    compute_prediction = step.compose_function([prediction_name, "label"], _UPDATE_INPUT_NAMES)
    return UnitFunctions(compute_target, compute_prediction.apply_to_outputs(compute_loss))


def _compute_sign_loss(field: float, label: float) -> float:
    """Return the zero-one loss of sign(`field`)."""
    return (1 - np.sign(field) * label) / 2


def _compute_squared_loss(output: float, label: float) -> float:
    return (output - label) ** 2 / 2


class UnitRecord(LaneRecord):
    """One student, its averages over examples, and their workspaces. Each lane is one node."""

    step: ClassVar[UnitFunctions]
    method: ClassVar[IntegrationMethod]

    # The student. The components of J/|J| along the axes, of which the teacher's is the first.
    axis_components: Annotated[Float64Buffer, "axis_count"]
    # 1 − r², the fraction of Q that is orthogonal to the first axis, free of cancellation.
    orthogonal_fraction: float
    norm: float  # √Q
    bias: float
    norm_gap: float  # 1 − Q
    alpha: float

    # The averages. δ includes the learning rate, and each includes its factors of the spread.
    mean_update: float  # ⟨δ⟩
    mean_square_update: float  # ⟨δ²⟩
    mean_update_slope: float  # √Q ⟨∂δ/∂y⟩, the coefficient of J/|J| in ⟨δ ξ⟩
    axis_coefficients: Annotated[Float64Buffer, "axis_count"]  # those of the axes in ⟨δ ξ⟩
    student_moment: float  # ⟨δ J·ξ⟩/√(NQ)
    state_changes: Annotated[Float64Buffer, "state_count"]

    # For a sign student, the probability of a positive target as a function of the teacher's field:
    # its value at −∞, and the position and the size of each of its jumps.
    base_probability: float
    discontinuities: Annotated[Float64Buffer, MAX_BREAKPOINTS, 2]
    discontinuity_count: int
    # Multiplies the clusters' spreads, for the smaller variance of clustered binary inputs.
    spread_factor: float

    # At each outer node: the probabilities of a positive and of a negative target, and the
    # derivative of the former with respect to the mean of the teacher's field.
    positive_probability: Row
    negative_probability: Row
    probability_slope: Row
    # At each inner node, for the integral over the noise: the target and the teacher's z.
    inner_target: Row
    inner_normal: Row
    student_workspace: QuadratureWorkspace
    teacher_workspace: QuadratureWorkspace
    noise_workspace: QuadratureWorkspace


def get_unit_shape(model: Model, step: StepGraph) -> KernelShape:
    """Return the shape of a `UnitRecord`, which has one lane for each node of a panel."""
    shape = KernelShape.from_model(model, NODE_COUNT, step)
    return shape._replace(integrand_count=FIRST_CHANGE_ROW + len(step.states))


def create_unit_record(model: Model, step: StepGraph, stage: int = 0) -> LaneGroups[UnitRecord]:
    """Return a one-element array of `UnitRecord`, with the constants of `stage` at N = ∞.

    Raises:
        PsimError: The teacher of a sign student changes sign too often.
    """
    records = LaneGroups(UnitRecord, step, get_unit_shape(model, step), [model])
    records.enter_stage(stage, n=math.inf)
    state = records[0]
    state.spread_factor = 1.0
    if model.student.name == "sign" and not model.has_labelled_inputs:
        state.base_probability, positions, jumps = LossEvaluator(model, stage).sign_discontinuities
        if len(positions) > _MAX_TEACHER_DISCONTINUITIES:
            raise PsimError(
                f"the teacher changes sign {len(positions)} times; the quadrature supports "
                f"a --teacher with at most {_MAX_TEACHER_DISCONTINUITIES} sign changes"
            )
        state.discontinuities[: len(positions)] = np.column_stack([positions, jumps])
        state.discontinuity_count = len(positions)
    return records
