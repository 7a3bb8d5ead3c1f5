"""Examples of user-defined rules and a user-defined teacher. See docs/rules.md."""

import math

from perceptron_sim import learning_rule, normal_ratio, optimal_weight


def margin(x, kappa=0.5):
    """The perceptron rule with a margin: update whenever the stability `x` < `kappa`."""
    return 1.0 if x < kappa else 0.0


@learning_rule(q0=1, scale_free=True)
def clipped_adatron(x, q, cutoff=1.0):
    """AdaTron without updates at `x` ≤ −`cutoff`, where most errors are due to flipped labels."""
    return -math.sqrt(q) * x if -cutoff < x <= 0 else 0.0


@learning_rule(q0=0)
def cautious(x, q, one_minus_q, doubt=0.2):
    """The optimal rule for output noise with a fixed assumed flip probability, `doubt`."""
    width = math.sqrt(one_minus_q)
    return (1 - 2 * doubt) * width * normal_ratio(math.sqrt(q) * x / width, doubt)


@learning_rule(state={"gain": 1.0})
def self_annealing(h, gain, speed=0.5, level=2.0):
    """The perceptron rule, with a learning rate `gain` that tracks `level` × the error rate."""
    wrong = 1.0 if h <= 0 else 0.0
    return gain * wrong, speed * gain * (level * wrong - gain)  # f, then d gain/dα


@learning_rule(q0=0, state={"noise": 0.0})
def fast_estimate(h, one_minus_q, noise, alpha, speed=2.0):
    """The adaptive rule with a schedule for Λ: its estimate `noise` adapts at `speed`/(1 + α)."""
    wrong = 1.0 if h <= 0 else 0.0
    f = optimal_weight(h, one_minus_q, min(noise, 0.5), 1.0)
    return f, speed / (1 + alpha) * (wrong - noise)


@learning_rule(q0=1, state={"labels": 0.0})
def selective(x, width=0.3):
    """The perceptron rule that queries labels only at |`x`| < `width`; `labels` is queries/N."""
    asks = abs(x) < width
    return (1.0 if asks and x <= 0 else 0.0), (1.0 if asks else 0.0)


def reversed_wedge(u):
    """A non-monotonic teacher that no perceptron can realise. Use it with --activation sign."""
    return u * (1.5 - u) * (1.5 + u)
