"""Config files in different encodings and spellings, and results that are used as configs."""

import tomllib
from pathlib import Path

import pytest
from helpers import ROOT, SMALL_RUN_FLAGS, assert_same_run, full, resolve_options, simulate

import perceptron_sim

CANONICAL_CONFIG = """scenario = "output-noise"
n = 1000000
alpha_max = 2
rule = "adaptive-omega"
[sweep]
lam = [0, 0.1]
"""


@pytest.mark.parametrize(
    "content",
    [
        "\ufeff" + CANONICAL_CONFIG,
        CANONICAL_CONFIG.replace("\n", "\r\n"),
        CANONICAL_CONFIG.replace("1000000", "1e6"),
        CANONICAL_CONFIG.replace("alpha_max", "alpha-max"),
        CANONICAL_CONFIG.replace("\nn =", "\nN ="),
        CANONICAL_CONFIG.upper(),
        CANONICAL_CONFIG.replace("adaptive-omega", "Adaptive_Omega").replace(
            "[0, 0.1]", '"0:0.1:2"'
        ),
    ],
    ids=["BOM", "CRLF", "1e6", "hyphen", "capital N", "upper case", "rule name and range"],
)
def test_equivalent_config_has_same_identity(content):
    Path("canonical.toml").write_text(CANONICAL_CONFIG)
    Path("variant.toml").write_bytes(content.encode())
    expected = resolve_options(config="canonical.toml").identity
    assert resolve_options(config="variant.toml").identity == expected


@pytest.mark.parametrize(
    ("content", "expected_message"),
    [
        (b"studnets = 3", "did you mean students"),
        (b"lambda = 0.1", "did you mean lam"),
        (b"lam = true", "lam must be a number"),
        (b"lam = [0.1, 0.2]", "lam must be a number"),
        (b"lam = nan", "finite"),
        (b"lam = 0,1", "line 1"),
        (b"n = 10\nN = 20", "twice"),
        (b"means_only = 3", "true or false"),
        (b"time_limit = 30", "with a unit"),
        (b"[sweep]\nseed = 3", "above any [table]"),
        ("lam = 0.1".encode("utf-16"), "UTF-8"),
    ],
)
def test_invalid_config_is_rejected_with_its_path(psim, content, expected_message):
    Path("c.toml").write_bytes(content)
    message = psim("output-noise --config c.toml", code=2).stderr
    assert expected_message in message and "c.toml" in message


def test_explicit_options_override_config_keys_and_their_alternatives():
    Path("c.toml").write_text(CANONICAL_CONFIG)
    assert resolve_options(config="c.toml", lam=0.3).sweep_axes == {}
    scheduled_model = resolve_options(config="c.toml", lam_schedule="0:0.3,1:0").models[0]
    assert scheduled_model.schedules["lam"] == ((0, 0.3), (1, 0))
    assert resolve_options(config="c.toml", alphas="5,7").alphas == [5, 7]
    assert [*resolve_options(config="c.toml", sweep={"n": [10, 20]}).sweep_axes] == ["lam", "n"]


@pytest.mark.parametrize(
    "config_path", sorted((ROOT / "configs").rglob("*.toml")), ids=lambda path: path.name
)
def test_shipped_configs_resolve(config_path):
    assert resolve_options(config=config_path).models


@full
def test_result_as_config_reproduces_its_run(psim):
    flags = "--lam-schedule 0:0.2,1:0.1 --sweep rule=adatron,adaptive"
    psim(f"adaptive {SMALL_RUN_FLAGS} {flags} -o a.h5")
    psim("run --config a.h5 -o b.h5")
    original = perceptron_sim.load("a.h5")
    assert_same_run(original, perceptron_sim.load("b.h5"))
    Path("spec.toml").write_text(original.attrs["spec"])
    assert "already holds" in psim("run --config spec.toml -o a.h5").stderr
    overridden = resolve_options(config="a.h5", rule="optimal", points=3)
    assert overridden.models[0].parameters.q0 == 0
    assert overridden.alphas[-1] == 2
    assert overridden.seed == int(original.attrs["seed"])
    assert "--scenario" in psim("clustered --config a.h5", code=2).stderr


def test_seed_above_64_bits_is_stored_exactly():
    result = simulate(seed=2**127 + 1, n=10, alphas=[1], inputs="gaussian", output="a.h5")
    assert result.attrs["seed"] == tomllib.loads(result.attrs["spec"])["seed"] == str(2**127 + 1)
    assert resolve_options(config="a.h5").seed == 2**127 + 1
