"""The entries of the cache on disk, and what their keys depend on."""

import itertools
from pathlib import Path

import pytest

from perceptron_sim.jit import cache


@pytest.fixture(autouse=True)
def empty_cache(monkeypatch, tmp_path):
    monkeypatch.setenv("PSIM_CACHE_DIR", str(tmp_path))


@pytest.fixture
def load_entry():
    """A function that loads one entry, whose content says how often it was created before."""
    creation_counter = itertools.count()

    def create_content():
        return f"created {next(creation_counter)}".encode()

    return lambda: cache.load_or_create(cache.get_entry_path("key", ".o"), create_content)


def test_change_of_numba_version_triggers_recompilation(monkeypatch, load_entry):
    monkeypatch.setattr(cache, "_describe_compiler", cache._describe_compiler.__wrapped__)
    assert [load_entry(), load_entry()] == [b"created 0"] * 2
    monkeypatch.setattr(cache, "get_package_version", lambda name: "0.0")
    assert load_entry() == b"created 1"


def test_truncated_entry_is_created_again(load_entry):
    load_entry()
    path = cache.get_entry_path("key", ".o")
    path.write_bytes(path.read_bytes()[:-1])
    assert load_entry() == b"created 1"


def test_entry_stays_in_memory_if_the_cache_is_unwritable(monkeypatch, caplog, load_entry):
    Path("file").touch()
    monkeypatch.setenv("PSIM_CACHE_DIR", str(Path("file/cache").absolute()))
    assert [load_entry(), load_entry()] == [b"created 0"] * 2
    assert caplog.text.count("set PSIM_CACHE_DIR") == 1


def test_counter_accumulates_and_is_zero_if_unwritable():
    assert [cache.increment_counter(Path("counter"), amount) for amount in (2, 3)] == [2, 5]
    assert cache.increment_counter(Path("missing/counter"), 2) == 0
