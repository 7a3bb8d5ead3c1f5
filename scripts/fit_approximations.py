"""Print the coefficients of the approximations in special.py, randomness.py and tanh.py.

Each polynomial or rational function is a least-squares fit of the relative error on Chebyshev
nodes, which is close to a minimax fit. Requires mpmath.
"""

import mpmath as mp

mp.mp.dps = 60
REWEIGHTING_ITERATIONS = 10
# The step sizes of the Gauss–Newton iteration, which is damped while far from the optimum.
GAUSS_NEWTON_STEP_SIZES = [0.3] * 8 + [1] * 12


def compute_chebyshev_nodes(low, high, count=200):
    """Return `count` Chebyshev nodes of the first kind on the interval [low, high]."""
    return [low + (high - low) * (1 + mp.cospi((k + 0.5) / count)) / 2 for k in range(count)]


def fit_rational(function, nodes, numerator_degree, denominator_degree=0):
    """Fit P/Q with Q(0) = 1 to `function` at `nodes`, by the Sanathanan–Koerner iteration.

    Returns:
        The coefficients of P and of Q in increasing degree, and the maximum relative error as text.
    """
    values, weights = [function(x) for x in nodes], [1] * len(nodes)
    for _ in range(REWEIGHTING_ITERATIONS if denominator_degree else 1):
        rows = [
            [weight * x**k / value for k in range(numerator_degree + 1)]
            + [-weight * x**k for k in range(1, denominator_degree + 1)]
            for x, value, weight in zip(nodes, values, weights, strict=True)
        ]
        solution = list(mp.qr_solve(mp.matrix(rows), mp.matrix(weights))[0])
        numerator = solution[: numerator_degree + 1]
        denominator = [1, *solution[numerator_degree + 1 :]]
        weights = [1 / mp.polyval(denominator[::-1], x) for x in nodes]
    max_error = max(
        abs(mp.polyval(numerator[::-1], x) * weight / value - 1)
        for x, value, weight in zip(nodes, values, weights, strict=True)
    )
    return format_fit(numerator, denominator, max_error)


def fit_tanh_by_erf_sum(term_count):
    """Fit tanh(y) by Σ wₖ erf(y/(√2 sₖ)) with `term_count` terms, by the Gauss–Newton iteration.

    Returns:
        The scales sₖ, the weights wₖ, and the maximum absolute error as text.
    """
    nodes = [6 * x * x for x in compute_chebyshev_nodes(0, 1.5, 80)]

    def fit_weights(scales):
        """Return the residuals at `nodes` and the least-squares weights, for fixed `scales`."""
        columns = [[mp.erf(y / scale / mp.sqrt(2)) for y in nodes] for scale in scales]
        # The last weight is eliminated by Σ wₖ = 1, so that the sum tends to 1 as tanh does.
        design, last_column = mp.matrix(columns[:-1]).T, mp.matrix(columns[-1])
        design -= last_column * mp.ones(1, term_count - 1)
        target = mp.matrix([mp.tanh(y) for y in nodes]) - last_column
        weights = mp.qr_solve(design, target)[0]
        return design * weights - target, [*weights, 1 - sum(weights)]

    scales = [0.3 * 6 ** ((k + 0.5) / term_count) for k in range(term_count)]
    for step_size in GAUSS_NEWTON_STEP_SIZES:
        residuals, _ = fit_weights(scales)
        derivatives = []  # by forward differences
        for index in range(term_count):
            perturbed_scales = list(scales)
            perturbed_scales[index] += mp.mpf(1e-20)
            perturbed_residuals, _ = fit_weights(perturbed_scales)
            derivatives.append(list((perturbed_residuals - residuals) * 1e20))
        steps = mp.qr_solve(mp.matrix(derivatives).T, residuals)[0]
        scales = [scale - step_size * step for scale, step in zip(scales, steps, strict=True)]
    residuals, weights = fit_weights(scales)
    return format_fit(scales, weights, mp.norm(residuals, mp.inf))


def format_fit(first_coefficients, second_coefficients, max_error):
    """Return a fit's two coefficient lists as tuples of floats, and `max_error` as text."""
    return (
        tuple(map(float, first_coefficients)),
        tuple(map(float, second_coefficients)),
        f"error {float(max_error):.1e}",
    )


def scaled_exp2(x):
    return 2**x / mp.sqrt(2 * mp.pi)


def mills_ratio(t):
    return mp.ncdf(-t) / mp.npdf(t)


def main():
    exponent_nodes = compute_chebyshev_nodes(-0.5, 0.5)
    positive_nodes = [4 * u / (1 - u) for u in compute_chebyshev_nodes(0, 1)]
    log_nodes = compute_chebyshev_nodes(0.5**0.5 - 1, 2**0.5 - 1)
    squared_angle_nodes = compute_chebyshev_nodes(0, (mp.pi / 2) ** 2)
    for name, function, nodes, *degrees in (
        ("2^x/√(2π)", scaled_exp2, exponent_nodes, 10),
        ("Φ(-t)/φ(t)", mills_ratio, positive_nodes, 8, 9),
        ("low-precision 2^x/√(2π)", scaled_exp2, exponent_nodes, 6),
        ("low-precision Φ(-t)/φ(t)", mills_ratio, positive_nodes, 4, 5),
        ("ln(1+x)/x", lambda x: mp.log1p(x) / x, log_nodes, 8),
        ("sin(x)/x in x²", lambda y: mp.sinc(mp.sqrt(y)), squared_angle_nodes, 4),
        ("(cos(x)-1)/x² in x²", lambda y: (mp.cos(mp.sqrt(y)) - 1) / y, squared_angle_nodes, 4),
        ("(1-exp(-x))/x", lambda x: -mp.expm1(-x) / x, compute_chebyshev_nodes(0, 0.75), 5),
    ):
        print(name, *fit_rational(function, nodes, *degrees))
    for precision, term_count in (("high", 7), ("medium", 4), ("low", 2)):
        print(f"{precision}-precision tanh as a sum of erf", *fit_tanh_by_erf_sum(term_count))


if __name__ == "__main__":
    main()
