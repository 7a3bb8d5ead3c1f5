"""The warning for models in which the rule `optimal` is not optimal."""

import pytest


@pytest.mark.parametrize("flags", ["--decay 0.1", "--drift 0.1", "--rate 2"])
def test_warning_is_printed_only_if_rule_is_not_optimal(psim, flags):
    command_line = "submit --scenario output-noise --shards 1 --dry-run"
    assert "not optimal" in psim(f"{command_line} {flags} -o a").stderr
    assert "not optimal" not in psim(f"{command_line} -o b").stderr
