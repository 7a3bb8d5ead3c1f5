"""The parsing of Slurm's time formats."""

import math

import pytest

from perceptron_sim.slurm.commands import parse_time_limit


@pytest.mark.parametrize(
    ("text", "expected_seconds"),
    [
        ("30", 1800),
        ("10:30", 630),
        ("1:00:00", 3600),
        ("2-12", 216_000),
        ("1-00:30", 88_200),
        ("90m", 5400),
        ("0", math.inf),
        ("1:2:3", 3723),
        ("0:90:00", 5400),
        ("1-2:3", 93_780),
    ],
)
def test_parse_time_limit_accepts_slurm_formats(text, expected_seconds):
    assert parse_time_limit(text) == expected_seconds
