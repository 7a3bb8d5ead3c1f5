"""The division of a configuration's runs into blocks."""

import math

import pytest
from helpers import resolve_options

from perceptron_sim.execution.plan import ExecutionPlan


@pytest.mark.parametrize("inputs", ["binary", "gaussian"])
@pytest.mark.parametrize(
    ("student_count", "thread_count"), [(100, 2), (100, 4), (7, 7), (333, 3), (1, 5)]
)
def test_blocks_balance_load_across_threads(inputs, student_count, thread_count):
    configuration = resolve_options(scenario="output-noise", inputs=inputs, students=student_count)
    plan = ExecutionPlan(configuration)
    loads = [0] * thread_count
    while sum(loads) < student_count:
        block_size, _ = plan.compute_block_shape(plan.families[0], thread_count, sum(loads))
        loads[loads.index(min(loads))] += block_size
    assert sum(loads) == student_count
    assert max(loads) <= 1.1 * math.ceil(student_count / thread_count)
