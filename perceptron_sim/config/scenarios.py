"""The scenarios. Each is only a set of defaults for the general model, never a code path."""

import math
from typing import NamedTuple

from ..model.defaults import COMMITTEE_INITIAL_CONDITIONS


class Scenario(NamedTuple):
    """A named starting point for a configuration, which is also a command."""

    summary: str  # one line, short enough for the list of commands
    description: str  # the paragraph that follows it in the command's help
    defaults: dict[str, float | str]  # these replace the defaults of the model's parameters
    main_options: tuple[str, ...]  # the five model options that the help lists first


SCENARIOS = {
    "output-noise": Scenario(
        summary="Binary classification with randomly flipped labels.",
        description="A student perceptron learns a teacher perceptron from a stream of random "
        "examples, each seen once. Each label is flipped with probability λ. The default rule "
        "is the on-line rule that minimises the generalisation error at that noise level.",
        defaults={"lam": 0.1, "rule": "optimal"},
        main_options=("lam", "rule", "rate", "inputs", "n"),
    ),
    "weight-noise": Scenario(
        summary="Binary classification with a noisy teacher vector.",
        description="A student perceptron learns a teacher perceptron from a stream of random "
        "examples, each seen once. Each label comes from a randomly perturbed copy of the "
        "teacher's weights, whose cosine similarity to the true weights is ω, so wrong labels "
        "lie near the decision boundary. For large N this is equivalent to input noise.",
        defaults={"omega": math.cos(0.1 * math.pi), "rule": "optimal"},
        main_options=("omega", "rule", "rate", "inputs", "n"),
    ),
    "clustered": Scenario(
        summary="Binary classification of inputs from two clusters.",
        description="A student perceptron learns a teacher perceptron from a stream of examples, "
        "each seen once. The inputs come from a mixture of two overlapping clusters at distance "
        "ρ on either side of the origin, and η is the cosine between the teacher and their axis. "
        "The default rule is Hebbian learning.",
        defaults={"rho": 2.0, "eta": 0.2, "q0": 1.0, "rule": "hebb"},
        main_options=("rho", "eta", "rule", "rate", "n"),
    ),
    "adaptive": Scenario(
        summary="Binary classification with unknown label noise.",
        description="A student perceptron learns a teacher perceptron from a stream of random "
        "examples whose labels are flipped with probability λ. The student does not know λ: it "
        "estimates it from its running error rate, and adapts its updates to that estimate Λ.",
        defaults={"lam": 0.1, "rule": "adaptive"},
        main_options=("lam", "adapt_rate", "assume_lam", "lam_schedule", "n"),
    ),
    "regression": Scenario(
        summary="Linear or single-neuron regression by on-line SGD.",
        description="A single unit learns the real-valued output of a teacher unit by stochastic "
        "gradient descent on the squared error. The inputs are Gaussian, and the targets have "
        "Gaussian noise of standard deviation σ. Both units are linear by default; --teacher "
        "selects another activation function.",
        defaults={
            "inputs": "gaussian",
            "teacher": "linear",
            "sigma": 0.1,
            "rule": "gradient",
            "rate": 0.5,
        },
        main_options=("teacher", "sigma", "rate", "batch", "n"),
    ),
    "committee": Scenario(
        summary="Two-layer teacher and student networks, trained by SGD.",
        description="A student network with K hidden units learns a teacher network with M hidden "
        "units, by on-line stochastic gradient descent on the squared error with Gaussian inputs. "
        "By default this is the soft committee machine: erf activations, and second-layer weights "
        "fixed at 1. --head-rate trains the second layer too.",
        defaults={
            "inputs": "gaussian",
            "teacher": "erf",
            "teacher_units": 2,
            "rule": "gradient",
            "rate": 1.5,
            **COMMITTEE_INITIAL_CONDITIONS,
        },
        main_options=("units", "teacher_units", "teacher", "rate", "n"),
    ),
    "multiclass": Scenario(
        summary="Multiclass classification of a Gaussian mixture.",
        description="A linear classifier with one unit for each class learns which Gaussian "
        "cluster an input was drawn from. The cluster centres are at distance ρ from the origin. "
        "The default rule is softmax regression by on-line stochastic gradient descent.",
        defaults={
            "inputs": "gaussian",
            "clusters": 3,
            "rho": 2.0,
            "teacher": "cluster",
            "rule": "softmax",
            "rate": 0.5,
        },
        main_options=("clusters", "rho", "rule", "rate", "n"),
    ),
    "data": Scenario(
        summary="Classification or regression on a data set in a file.",
        description="Students learn the examples in a file one at a time, over repeated epochs, "
        "and their error is measured on its test set. The labels select the default rule: "
        "logistic regression for two classes, softmax regression for more, and least squares for "
        "real targets. There is no N → ∞ theory for a data set.",
        defaults={"teacher": "data"},
        main_options=("data", "label_column", "standardize", "rule", "rate"),
    ),
}
