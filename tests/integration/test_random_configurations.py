"""A random configuration either raises a descriptive error, or gives values in the valid range."""

import numpy as np
from helpers import full, resolve_options, simulate
from hypothesis import HealthCheck, example, given, settings
from hypothesis import strategies as st

import perceptron_sim
from perceptron_sim.config.options import OPTIONS

ARBITRARY_VALUES = st.recursive(
    st.none()
    | st.booleans()
    | st.integers()
    | st.floats()
    | st.text("0123456789.,:=-/e nafs", max_size=9),
    lambda elements: (
        st.lists(elements, max_size=3)
        | st.dictionaries(st.sampled_from(["lam", "n", "rule", "x"]), elements, max_size=2)
    ),
    max_leaves=5,
)
EXPECTED_ERROR_MESSAGES = ("q0", "at λ = 0.5", "less than one example")


@full
@settings(max_examples=1500, suppress_health_check=list(HealthCheck))
@given(st.dictionaries(st.sampled_from(list(OPTIONS)), ARBITRARY_VALUES, min_size=1, max_size=2))
@example({"sweep": {"x": False}})
def test_arbitrary_option_value_is_accepted_or_raises_bad_input(options):
    try:
        assert resolve_options(**{"scenario": "clustered"} | options).models
    except perceptron_sim.BadInput as error:
        assert 0 < len(str(error)) < 400


@st.composite
def draw_extreme_options(draw):
    """Draw numbers from wide ranges, for rules whose students cannot diverge."""

    def draw_number(minimum, maximum, *special_values):
        edge_cases = st.sampled_from([minimum, maximum, *special_values])
        return draw(edge_cases | st.floats(minimum, maximum))

    n = draw(st.sampled_from([4, 5, 9, 64, 65]))
    options = {
        "rule": draw(st.sampled_from(["hebb", "adatron", "optimal"])),
        "inputs": draw(st.sampled_from(["binary", "gaussian"])),
        "n": n,
        "lam": draw_number(0, 0.5, 0.4999999),
        "rate": draw_number(1e-9, 1e6, 1, 1, 1),
        "students": draw(st.sampled_from([1, 3])),
        "alphas": draw(st.sampled_from([[0.01], [0, 0.3], [0.3, 50]])),
    }
    if draw(st.booleans()):
        options |= {
            "omega": draw_number(1e-300, 1 - 1e-16, 1e-9),
            "rho": draw_number(1e-300, n**0.5),
            "eta": draw_number(-1, 1, 0),
        }
    return options


def is_probability(values):
    return ((values >= 0) & (values <= 1)).all()


@full
@settings(max_examples=120, suppress_health_check=list(HealthCheck))
@given(draw_extreme_options())
def test_extreme_options_give_valid_values_or_a_descriptive_error(options):
    try:
        result = simulate(**options, no_theory=False)
    except perceptron_sim.PsimError as error:
        assert any(message in str(error) for message in EXPECTED_ERROR_MESSAGES)
        return
    assert "failure" not in result.attrs
    assert is_probability(result.eps_g) and is_probability(result.eps_p)
    assert (abs(result.r) <= 1 + 1e-12).all()
    if "theory_failure" not in result.attrs:
        assert is_probability(result.eps_g_theory)
        assert (abs(result.r_theory) <= 1 + 1e-9).all()
    else:
        assert np.isnan(result.eps_g_theory[-1]) and "failed" in result.attrs["theory_failure"]
    # The Q of a scale-free rule may exceed the largest float.
    is_scale_free = options["rule"] in ("adatron", "oracle")
    assert (result.q >= 0).all() and (is_scale_free or np.isfinite(result.q).all())
