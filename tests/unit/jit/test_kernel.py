"""Generic and specialised kernels give the same bits, and a kernel switches when that is due."""

import os
import shutil

import pytest
from cases import CASES, ENGINES
from helpers import assert_same_run, build_options, mark_slow_cases, resolve_options, simulate

from perceptron_sim import BadInput
from perceptron_sim.engines.selection import select_engine
from perceptron_sim.jit import kernel, units

SMALL_RUN = {"n": 40, "students": 5, "alphas": [0.5, 10]}
CHAIN_OPTIONS = CASES["optimal, output noise"] | ENGINES["chain"] | SMALL_RUN
COMPARED_CASES = [
    ("optimal, output noise", "chain"),
    ("all options", "chain"),
    ("all options", "binary"),
    ("all options", "gaussian"),
    ("all on two layers", "chain"),
    ("all on two layers", "binary"),
    ("multiclass perceptron", "chain"),
    ("user-defined activation", "chain"),
]


def load_engine_kernel(options):
    configuration = resolve_options(**build_options(**options))
    model = configuration.models[0]
    return select_engine(configuration.engine, model).compile_kernel(model, True)


@pytest.mark.parametrize(
    ("case", "engine"), mark_slow_cases(COMPARED_CASES, lambda pair: pair == COMPARED_CASES[0])
)
def test_generic_and_specialized_code_give_the_same_bits(monkeypatch, case, engine):
    options, results = CASES[case] | ENGINES[engine] | SMALL_RUN, []
    for policy in ("never", "always"):
        monkeypatch.setenv("PSIM_SPECIALIZE", policy)
        results.append(simulate(**options, no_theory=case != "optimal, output noise"))
        assert load_engine_kernel(options).is_specialized == (policy == "always")
    assert results[0].equals(results[1])
    assert not results[0].equals(simulate(**options, seed=2))


@pytest.fixture
def start_new_process(monkeypatch, tmp_path):
    """A function that forgets all loaded kernels. The cache has only units at first."""
    monkeypatch.setenv("PSIM_SPECIALIZE", "never")
    simulate(**CHAIN_OPTIONS)
    ignore = shutil.ignore_patterns("*.o", "*.time", ".*")
    shutil.copytree(os.environ["PSIM_CACHE_DIR"], tmp_path / "cache", ignore=ignore)
    monkeypatch.setenv("PSIM_CACHE_DIR", str(tmp_path / "cache"))
    monkeypatch.setenv("PSIM_SPECIALIZE", "auto")
    return lambda: monkeypatch.setattr(kernel, "_loaded_kernels", {})


def test_switch_within_a_run_keeps_the_bits(monkeypatch, start_new_process):
    start_new_process()
    options = CHAIN_OPTIONS | {"alphas": [1, 1000], "no_skip": True, "threads": 2}
    tiers, run_kernel = [], kernel.CompiledKernel.run

    def run_and_exceed_threshold(self, arguments):
        tiers.append(self.is_specialized)
        run_kernel(self, arguments)
        self._add_generic_time(100.0)

    with monkeypatch.context() as patch:
        patch.setattr(kernel.CompiledKernel, "run", run_and_exceed_threshold)
        switched_result = simulate(**options)
    assert not tiers[0] and any(tiers)
    monkeypatch.setenv("PSIM_SPECIALIZE", "never")
    assert_same_run(switched_result, simulate(**options))


def test_generic_time_adds_up_across_processes(start_new_process):
    tiers = []
    for _ in range(3):
        start_new_process()
        engine_kernel = load_engine_kernel(CHAIN_OPTIONS)
        engine_kernel._add_generic_time(0.4 * engine_kernel._threshold_seconds)
        engine_kernel.prepare()
        tiers.append(engine_kernel.is_specialized)
    assert tiers == [False, False, True]
    start_new_process()
    assert load_engine_kernel(CHAIN_OPTIONS).is_specialized


def test_other_sizes_compile_nothing(monkeypatch):
    monkeypatch.setenv("PSIM_SPECIALIZE", "never")
    options = {"scenario": "committee", **SMALL_RUN}
    simulate(**options, units=2, teacher_units=3)
    monkeypatch.setattr(
        units.CompilationUnit, "load_bitcode", None
    )  # Any compilation raises TypeError.
    assert simulate(**options, units=11, teacher_units=7).eps_g.notnull().all()


def test_unknown_policy_is_rejected(monkeypatch):
    monkeypatch.setenv("PSIM_SPECIALIZE", "yes")
    with pytest.raises(BadInput, match="PSIM_SPECIALIZE must be one of auto, always, never"):
        simulate(**CHAIN_OPTIONS)
