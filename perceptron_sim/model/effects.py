"""The properties that a part declares, and by which fast paths decide whether they apply.

Each specialised engine or closed form lists the effects for which it is correct. A model with any
other effect falls back to the general path. A part that declares nothing has `Effect.UNDECLARED`,
which no fast path supports, so a new part gives correct results before it is optimised.
"""

from enum import Flag, auto


class Effect(Flag):
    """The ways in which a part departs from the basic model.

    In the basic model, a fixed teacher of orthonormal units labels fresh isotropic inputs, and each
    example adds a multiple of its input to J. Declare an effect only if its comment describes all
    that the part does, and test that the fast paths then agree with the general one.
    """

    # Only sets parameters of the basic model or the learning rate as a function of α, or only
    # records observables.
    NONE = 0

    # Inputs come from the Gaussian mixture `Model.mixture`.
    CLUSTERED_INPUTS = auto()
    # The components of the inputs or of the teacher have unequal variances.
    ANISOTROPY = auto()
    # Examples are stored and reused, so they are not independent of the student.
    REUSED_EXAMPLES = auto()

    # The teacher's field is mixed with a field in a random orthogonal direction.
    TEACHER_FIELD_NOISE = auto()
    # Zero-mean Gaussian noise is added to the target.
    TARGET_NOISE = auto()
    # The teacher rotates slightly after every step.
    TEACHER_DRIFT = auto()
    # The teacher is replaced between two stages of the schedule, and is constant within each.
    TEACHER_SWITCHES = auto()
    # Teacher units have a general Gram matrix, or constant weights in the target.
    WEIGHTED_TEACHER_UNITS = auto()

    # The student starts from explicit overlaps, which may differ between units.
    EXPLICIT_INITIAL_OVERLAPS = auto()
    # Each student unit has a second-layer weight in the output.
    WEIGHTED_STUDENT_UNITS = auto()
    # Each unit learns a bias, which is added to its field.
    LEARNT_BIAS = auto()
    # Each unit learns its second-layer weight.
    LEARNT_HEAD = auto()

    # J shrinks by a constant factor in every step, even where the rule makes no update.
    WEIGHT_DECAY = auto()
    # J is rescaled to a fixed norm after each update.
    NORMALIZATION = auto()
    # A step sums the updates of several examples, all computed from the same student.
    BATCHES = auto()
    # Each unit carries auxiliary vectors that are linear in J and its updates, with constant
    # coefficients, and whose fields the step does not read.
    LINEAR_AUXILIARY_VECTORS = auto()

    # The part declares no properties.
    UNDECLARED = auto()
