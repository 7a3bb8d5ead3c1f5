"""The partition of a configuration's runs into shards, in execution/plan.py."""

import numpy as np
from helpers import build_options, full
from hypothesis import given
from hypothesis import strategies as st

from perceptron_sim.config.option_parsing import parse_options
from perceptron_sim.config.resolution import resolve_configuration
from perceptron_sim.execution.plan import estimate_run_nanoseconds, get_shard_runs


@full
@given(
    st.lists(st.integers(4, 5000), min_size=1, max_size=5, unique=True),
    st.integers(1, 40),
    st.integers(1, 50),
)
def test_shards_cover_every_run_once_and_are_balanced(n_values, student_count, shard_count):
    run_count = student_count * len(n_values)
    shard_count = min(shard_count, run_count)
    options = build_options(sweep={"n": n_values}, students=student_count, seed=1, alphas=[10])
    configurations = [
        resolve_configuration(parse_options(options | {"shard": f"{index}/{shard_count}"}))
        for index in range(shard_count)
    ]
    shards = [get_shard_runs(configuration) for configuration in configurations]
    assert all(shards)
    assert [run for shard in shards for run in shard] == list(range(run_count))
    configuration = configurations[0]
    model_costs = [estimate_run_nanoseconds(configuration, model) for model in configuration.models]
    run_costs = np.repeat(model_costs, student_count)
    max_shard_cost = max(run_costs[shard].sum() for shard in shards)
    assert max_shard_cost <= run_costs.sum() / shard_count + 1.001 * run_costs.max()
