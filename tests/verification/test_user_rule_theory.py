"""The theory of user-defined rules, compared with simulations and with exact solutions."""

import numpy as np
import pytest
from helpers import (
    EXAMPLE_RULES,
    MAX_STANDARD_ERRORS,
    full,
    mark_slow_cases,
    simulate,
    solve_theory,
)

RULE_NAMES = ("margin", "self_annealing", "fast_estimate", "selective")


@pytest.mark.parametrize("name", mark_slow_cases(RULE_NAMES, lambda name: name == "selective"))
def test_example_rules_agree_with_their_theory(name):
    result = simulate(
        rule=f"{EXAMPLE_RULES}:{name}", lam=0.1, inputs="gaussian", alphas=[1, 10], no_theory=False
    )
    tolerance = MAX_STANDARD_ERRORS * result.eps_g_sem + 0.01 * result.eps_g_theory
    assert (abs(result.eps_g_mean - result.eps_g_theory) < tolerance).all()
    negative_control = 1.1 * result.eps_g_theory
    assert (abs(result.eps_g_mean - negative_control) > tolerance).all()


def pulsed_perceptron(x, alpha, start_alpha=50.0, end_alpha=51.0, amplitude=10.0):
    """The perceptron rule, multiplied by `amplitude` for `start_alpha` ≤ α < `end_alpha`."""
    if x <= 0:
        return amplitude if start_alpha <= alpha < end_alpha else 1.0
    return 0.0


@full
@pytest.mark.parametrize(
    ("start_alpha", "end_alpha"), [(50, 51), (20, 40), (0.1, 0.1001), (777, 777.8)]
)
def test_ode_solver_resolves_a_short_pulse_in_alpha(start_alpha, end_alpha):
    def solve_error(**options):
        return solve_theory(lam=0.1, q0=1, alphas=[end_alpha * 1.02], **options).eps_g_theory

    interval = {"start_alpha": start_alpha, "end_alpha": end_alpha}
    actual = solve_error(rule=pulsed_perceptron, set=interval)
    rate_schedule = [(0, 1), (start_alpha, 10), (end_alpha, 1)]
    expected = solve_error(rule="perceptron", schedule={"rate": rate_schedule})
    assert actual == pytest.approx(expected, rel=1e-6)
    assert actual != pytest.approx(solve_error(rule="perceptron"), rel=1e-4)  # negative control


def narrow_peak(x, lower_edge=1.0):
    return 100.0 if lower_edge <= x < lower_edge + 0.01 else 0.0


@full
def test_quadrature_resolves_a_narrow_peak_in_x():
    """At r = 0, x is standard normal, and dQ/dα = 2⟨fx⟩ + ⟨f²⟩."""
    lower_edges = np.linspace(-3, 3, 41) + 0.0037
    theory = solve_theory(rule=narrow_peak, q0=1, sweep={"lower_edge": lower_edges}, alphas=[1e-6])
    x = lower_edges + 0.005
    expected_slope = 0.01 * np.exp(-x * x / 2) / np.sqrt(2 * np.pi) * (200 * x + 1e4)
    np.testing.assert_allclose((theory.q_theory[:, 0] - 1) * 1e6, expected_slope, rtol=1e-3)
