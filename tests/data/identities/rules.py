"""User-defined rules that call psim's public functions. Their syntax is part of hashes.json."""

import perceptron_sim as psim
from perceptron_sim import learning_rule, normal_cdf, normal_ratio, optimal_weight


def scaled_optimal(h, one_minus_q, lam, k=1.0):
    return k * optimal_weight(h, one_minus_q, lam, 1.0)


def compute_fixed_weight(h):
    return optimal_weight(h, 0.5, 0.1, 1.0) + normal_ratio(h, 0.1)


def get_window(k):
    return -k, k


@learning_rule(window=get_window, state={"g": 1.0})
def stateful_optimal(h, lam_hat, g, k=2.0):
    return compute_fixed_weight(h) + optimal_weight(h, 0.5, lam_hat, 1.0) * normal_cdf(g), -g


def through_module(h):
    return psim.optimal_weight(h, 0.5, 0.1, 1.0) + psim.cos_pi(h) + psim.normal_pdf(h)


@learning_rule(state={"g": 1.0})
def stateful_gradient(label, output, slope, g, alpha):
    return (label - output) * slope * g, -g * alpha
