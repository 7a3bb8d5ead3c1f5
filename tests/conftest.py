"""The test tiers, and the fixtures that all tests share."""

import gc
import logging
import os
import signal
import sys

import pytest
from click.testing import CliRunner
from hypothesis import settings

from perceptron_sim.cli import psim as command
from perceptron_sim.execution.cancellation import STOP_SIGNALS

settings.register_profile("seeded", derandomize=True, deadline=None, database=None)
settings.load_profile("seeded")


def pytest_addoption(parser):
    parser.addoption("--all", action="store_true", help="also the tests that are marked `full`")


def pytest_collection_modifyitems(config, items):
    if not config.getoption("--all"):
        config.hook.pytest_deselected(
            items=[item for item in items if item.get_closest_marker("full")]
        )
        items[:] = [item for item in items if not item.get_closest_marker("full")]


def pytest_runtest_teardown():
    if pyplot := sys.modules.get("matplotlib.pyplot"):
        pyplot.close("all")  # or it warns once twenty are open
    gc.freeze()  # the compiler leaves so many objects that a collection would take seconds


def pytest_configure(config):
    """All tests and their subprocesses share compiled kernels, but not with the user."""
    config.addinivalue_line("markers", "full: slow, so it runs only with --all")
    # Under nohup, subprocesses would inherit an ignored SIGHUP. They do not inherit a handler.
    if signal.getsignal(signal.SIGHUP) == signal.SIG_IGN:
        signal.signal(signal.SIGHUP, lambda *_: None)
    os.environ |= {"OPENBLAS_NUM_THREADS": "1", "MPLBACKEND": "agg"}
    for name in ("OMP_NUM_THREADS", "NUMBA_NUM_THREADS", "PSIM_SPECIALIZE"):
        os.environ.pop(name, None)
    os.environ["PSIM_CACHE_DIR"] = str(config.cache.mkdir("kernels"))
    os.environ["PATH"] = os.pathsep.join([os.path.dirname(sys.executable), os.environ["PATH"]])


@pytest.fixture(autouse=True)
def temporary_working_directory(tmp_path, tmp_path_factory, monkeypatch):
    monkeypatch.setenv("XDG_STATE_HOME", str(tmp_path_factory.mktemp("state")))
    monkeypatch.chdir(tmp_path)


@pytest.fixture
def psim():
    """Run a command in this process, check its exit code, and return click's result."""
    handlers = {number: signal.getsignal(number) for number in STOP_SIGNALS}

    def run_command(line, *extra_arguments, code=0):
        result = CliRunner().invoke(
            command, [*line.split(), *map(str, extra_arguments)], catch_exceptions=False
        )
        for number, handler in handlers.items():
            signal.signal(number, handler)
        logging.getLogger("perceptron_sim").handlers.clear()
        assert result.exit_code == code, result.output
        return result

    return run_command
