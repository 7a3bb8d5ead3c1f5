"""The models on which the engines are compared with the reference implementation, literal.py.

A case maps psim's option names to values. Its key determines the N and the input distribution with
which it is tested (see reference_comparison.py), so renaming a case changes its test.
"""

from helpers import EXAMPLE_RULES, PAPER_RULES, USER_TANH_ACTIVATION

NOISE_SETTINGS = {
    "noiseless": {},
    "output noise": {"lam": 0.15},
    "weight noise and clusters": {"omega": 0.8, "rho": 1.5, "eta": 0.4},
    "both noises and clusters": {"lam": 0.1, "omega": 0.9, "rho": 2.0, "eta": -0.3},
}
RATE_AND_DRIFT_OPTIONS = {"rate": 0.7, "anneal": 2.0, "decay": 0.3, "drift": 0.2, "omega": 0.9}
# Every rule is tested with output noise, and the optimal rule in every setting. These are added.
ADDITIONAL_RULE_SETTINGS = {
    ("adatron", "noiseless"),
    ("adaptive-omega", "weight noise and clusters"),
}
PAPER_CASES = {
    f"{rule}, {name}": {"rule": rule, "q0": float(rule == "adatron"), **noise_options}
    for rule in PAPER_RULES
    for name, noise_options in NOISE_SETTINGS.items()
    if name == "output noise" or rule == "optimal" or (rule, name) in ADDITIONAL_RULE_SETTINGS
} | {
    "weight noise": {"rule": "optimal", "omega": 0.8},
    "clusters": {"rule": "hebb", "rho": 2.0, "eta": 0.2, "q0": 1.0},
    "fixed estimate": {"rule": "optimal", "lam": 0.1, "assume_lam": 0.3, "assume_omega": 0.9},
    "schedule": {"rule": "optimal", "lam_schedule": [(0, 0.3), (1.1, 0.0)]},
    "initial estimate": {"rule": "adaptive", "lam": 0.1, "assume_lam": 0.2, "adapt_rate": 2.0},
    "teacher on the axis": {"rule": "hebb", "rho": 1.0, "eta": 1.0},
    "all options": {"rule": "optimal", "lam": 0.05, **RATE_AND_DRIFT_OPTIONS},
}
MIXTURE = [
    {"centre": [0.5, 1], "weight": 2},
    {"centre": [-1, 0, 0.7], "spread": 0.5},
    {"centre": [0, -1, -1], "spread": 1.4},
]
GRADIENT = {"rule": "gradient", "q0": 0.5, "rate": 0.5}
SINGLE_UNIT_CASES = {
    "regression": GRADIENT | {"teacher": "linear", "sigma": 0.3, "q0": 0.0},
    "erf": GRADIENT | {"teacher": "erf", "sigma": 0.2, "rate": 2.0, "decay": 0.1, "r0": -0.4},
    "relu learns square": GRADIENT
    | {"teacher": "square", "activation": "relu", "bias_rate": 0.5, "rate": 0.2, "r0": 0.3},
    "phase retrieval": GRADIENT
    | {"teacher": "square", "rate": 0.04, "r0": 0.3, "normalize": True, "q0": 1.0},
    "erf learns sign": GRADIENT | {"teacher": "sign", "activation": "erf", "sigma": 0.2},
    "user-defined activation": GRADIENT
    | {"teacher": "erf", "activation": USER_TANH_ACTIVATION, "r0": "random"},
    "user-defined teacher": {
        "rule": "perceptron",
        "teacher": f"{EXAMPLE_RULES}:reversed_wedge",
        "activation": "sign",
        "q0": 1.0,
    },
    "noisy user-defined teacher": {
        "rule": "hebb",
        "teacher": f"{EXAMPLE_RULES}:reversed_wedge",
        "activation": "sign",
        "sigma": 0.7,
    },
    "sign of relu": {"rule": "hebb", "teacher": "relu", "activation": "sign", "bias_rate": 1.0},
    "unequal classes": {
        "rule": "logistic",
        "teacher": "cluster",
        "rho": 1.2,
        "balance": 0.8,
        "bias_rate": 1.0,
        "lam": 0.05,
        "sigma": 0.6,
    },
    "regression on classes": GRADIENT
    | {"teacher": "cluster", "activation": "linear", "rho": 1.0, "balance": 0.3},
    "bias with weight noise": {
        "rule": "hinge",
        "rho": 1.5,
        "eta": 0.5,
        "balance": 0.7,
        "omega": 0.8,
        "sigma": 0.3,
        "bias_rate": 0.7,
        "rate": 0.77,
    },
    "state": {"rule": f"{EXAMPLE_RULES}:self_annealing", "normalize": True, "q0": 1.0, "lam": 0.1},
    "schedules": {
        "rule": "logistic",
        "anneal": 1.0,
        "anneal_power": 0.5,
        "schedule": {
            "rate": [(0, 2), (1.3, 0.5)],
            "decay": [(0, 0), (2, 0.5)],
            "sigma": [(0, 1), (0.7, 0.2)],
        },
    },
    "mixture": {"rule": "hinge", "cluster": MIXTURE, "q0": 1.0, "bias_rate": 0.3},
    "mixture's labels": {
        "rule": "logistic",
        "teacher": "cluster",
        "cluster": [cluster | {"label": index % 2} for index, cluster in enumerate(MIXTURE)],
    },
}
COMMITTEE = GRADIENT | {"teacher": "erf", "rate": 1.5, "r0": 0.3, "sigma": 0.1}
CLASSES = {"teacher": "cluster", "rho": 1.5, "clusters": 3, "lam": 0.1}
MULTI_UNIT_CASES = {
    "as many units": COMMITTEE | {"teacher_units": 2},
    "fewer units": COMMITTEE | {"teacher_units": 3, "units": 2, "r0": "random"},
    "more units": COMMITTEE | {"teacher_units": 2, "units": 4, "r0": "random", "decay": 0.2},
    "one unit learns two": COMMITTEE | {"teacher_units": 2, "units": 1, "q0": 0.0, "r0": 0.0},
    "relu committee": COMMITTEE
    | {"teacher": "relu", "teacher_units": 2, "rate": 0.3, "bias_rate": 0.5, "normalize": True},
    "user-defined committee": COMMITTEE
    | {
        "teacher": USER_TANH_ACTIVATION,
        "activation": USER_TANH_ACTIVATION,
        "teacher_units": 2,
        "rho": 1.0,
        "eta": 0.6,
    },
    "drifting teacher": COMMITTEE | {"units": 3, "drift": 0.3},
    "sign of a committee": {
        "rule": "hebb",
        "teacher": "erf",
        "teacher_units": 2,
        "activation": "sign",
        "sigma": 0.3,
    },
    "softmax": CLASSES | {"rule": "softmax", "bias_rate": 0.3},
    "multiclass perceptron": CLASSES | {"rule": "multiclass-perceptron"},
    "four classes": CLASSES
    | {"rule": "multiclass-perceptron", "clusters": 4, "q0": 0.5, "r0": "random"},
    "two classes": {
        "rule": "softmax",
        "teacher": "cluster",
        "activation": "argmax",
        "rho": 1.0,
        "balance": 0.7,
        "lam": 0.1,
    },
}
STORED_EXAMPLE_CASES = {
    "training set": {"rule": "perceptron", "lam": 0.2, "training_set": 0.7},
    "shuffled set": {
        "rule": "hebb",
        "rho": 1.5,
        "eta": 0.4,
        "omega": 0.8,
        "training_set": 1.0,
        "order": "shuffled",
        "bias_rate": 0.5,
    },
    "fixed set": COMMITTEE | {"teacher_units": 2, "training_set": 1.2, "order": "fixed"},
    "set of classes": CLASSES | {"rule": "softmax", "training_set": 1.0},
}
TWO_LAYERS = GRADIENT | {"teacher": "erf", "rate": 1.0, "sigma": 0.1, "head_rate": 1.5}
GRADED_TEACHER = {"teacher_gram": [[1, 0.5], [0.5, 2]], "teacher_head": [1, -1.5], "head": [0.5, 1]}
INITIAL_OVERLAPS = {
    "overlap_teacher": [[0.2, 0], [0.1, -0.3]],
    "overlap_student": [[0.5, 0.1], [0.1, 0.8]],
}
THREE_TASKS = {"switch": (0.7, 1.4, 2.0, 2.6), "tasks": 3, "similarity": 0.4}
TWO_LAYER_CASES = {
    "graded teacher, learnt heads": TWO_LAYERS | GRADED_TEACHER | {"r0": 0.3},
    "initial overlaps": TWO_LAYERS
    | GRADED_TEACHER
    | {"start": INITIAL_OVERLAPS, "q0": None, "normalize": True},
    "three tasks": TWO_LAYERS | THREE_TASKS | {"units": 2, "r0": 0.3, "head": [1, 0.5]},
    "tasks of a sign student": THREE_TASKS | {"rule": "oracle", "omega": 0.9, "lam": 0.1},
    "one unit with a head": TWO_LAYERS | {"teacher": "tanh", "teacher_gram": [2], "head": 0.5},
    "relu units that overlap": TWO_LAYERS
    | {"teacher": "relu", "teacher_units": 2, "teacher_overlap": 0.6, "rate": 0.2, "r0": 0.3},
}
OPTIMIZER_CASES = {
    "batch": {"rule": "optimal", "lam": 0.1, "batch": 3},
    "batch beyond N": GRADIENT | {"teacher": "linear", "sigma": 0.3, "rate": 0.3, "batch": 13},
    "batch below K": COMMITTEE | {"teacher_units": 2, "units": 3, "batch": 2, "decay": 0.2},
    "batch of classes": CLASSES | {"rule": "softmax", "bias_rate": 0.5, "batch": 5},
    "momentum": {"rule": "hinge", "lam": 0.1, "momentum": 0.6, "rate": 0.41, "drift": 0.2},
    "average": {"rule": "perceptron", "lam": 0.2, "average": 0.9, "q0": 1.0, "normalize": True},
    "batch, momentum and average": {"rule": "logistic", "teacher": "cluster", "rho": 1.0}
    | {"balance": 0.7, "bias_rate": 1.0, "batch": 4, "momentum": 0.5, "average": 1.0}
    | {"anneal": 2.0, "schedule": {"decay": [(0, 0.3), (1.3, 0)]}},
    "all on two layers": TWO_LAYERS
    | {"units": 2, "r0": 0.3, "switch": (1.0, 2.0), "similarity": -0.3, "rate": 0.6}
    | {"batch": 3, "momentum": 0.4, "average": 0.5, "normalize": True},
}
STORED_EXAMPLE_CASES["batches of a set"] = OPTIMIZER_CASES["batch, momentum and average"] | {
    "training_set": 1.1
}
CASES = (
    PAPER_CASES
    | SINGLE_UNIT_CASES
    | MULTI_UNIT_CASES
    | STORED_EXAMPLE_CASES
    | TWO_LAYER_CASES
    | OPTIMIZER_CASES
)
# The weights engine with binary and with Gaussian inputs, and the overlap engine's Markov chain.
ENGINES = {
    "binary": {"inputs": "binary"},
    "gaussian": {"inputs": "gaussian", "engine": "weights"},
    "chain": {"inputs": "gaussian"},
}
