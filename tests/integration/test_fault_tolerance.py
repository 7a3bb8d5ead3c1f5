"""Signals, killed processes and full disks lose no data, and a repeated command is safe."""

import os
import pty
import random
import resource
import signal
import subprocess
import sys
import termios
import threading
import time
from functools import partial
from pathlib import Path

import h5py
import psutil
import pytest
from helpers import assert_same_run, full, simulate, start_command, wait_for_exit, wait_until

import perceptron_sim
from perceptron_sim import load
from perceptron_sim.execution import checkpoint, processes, simulation
from perceptron_sim.execution.cancellation import STOP_SIGNALS
from perceptron_sim.execution.threads import submit_to_daemon_thread

SHORT_RUN = "output-noise --inputs gaussian --n 20 --alphas 1,2 --students 6"
ONE_SECOND_RUN = "output-noise --students 6 --alphas 1,3000 --no-theory"
LONG_RUN = "output-noise --students 6 --alphas 1,1e7 --no-theory"  # no test runs it to completion


def list_checkpoints():
    return sorted(Path().glob("*.checkpoint"))


def is_writing_or_has_exited(process):
    return any(Path().glob(f".*-{process.pid}.tmp")) or process.poll() is not None


def read_progress():
    """Return the maximum completed fraction of the checkpoints, or 0 if there are none."""
    return max((checkpoint.read_header(path)["done"] for path in list_checkpoints()), default=0)


def has_progressed_or_exited(process, initial_progress):
    return read_progress() > initial_progress or process.poll() is not None


@full
@pytest.mark.parametrize(
    "flags",
    [
        "--students 22 --alphas 1,100,2000 --save-weights",
        "--students 300 --alphas 1,100,1e7 --inputs gaussian",
        "--students 22 --alphas 1,100,1000 --inputs gaussian --n 500 --rule hebb --spectrum 0.5",
    ],
    ids=["binary inputs", "overlaps", "general weights"],
)
def test_repeatedly_killed_run_is_identical_to_an_uninterrupted_run(psim, flags):
    command_line = f"output-noise --lam-schedule 0:0.2,900:0.1 --seed 3 --no-theory {flags}"
    psim(f"{command_line} -o expected.h5")
    rng = random.Random(1)
    for _ in range(8):
        initial_progress = read_progress()
        # The checkpoint interval is so short that many signals arrive during a write.
        process = start_command(
            f"{command_line} -o a.h5 --checkpoint-every 0.001s --threads {rng.randint(1, 3)}"
        )
        wait_until(partial(has_progressed_or_exited, process, initial_progress))
        if rng.random() < 0.5:
            wait_until(partial(is_writing_or_has_exited, process), poll_interval=0)
        time.sleep(rng.random() * 0.01)
        stop_signal = rng.choice([signal.SIGKILL, signal.SIGTERM])
        process.send_signal(stop_signal)
        wait_for_exit(process, 75 if stop_signal == signal.SIGTERM else -signal.SIGKILL)
        assert not Path("a.h5").exists()
    assert 0 < read_progress() < 1
    assert "resuming" in psim(f"{command_line} -o a.h5").stderr
    assert_same_run(load("a.h5"), load("expected.h5"))
    assert sorted(os.listdir()) == ["a.h5", "expected.h5"]


@full
@pytest.mark.parametrize("stop_signal", STOP_SIGNALS, ids=lambda stop_signal: stop_signal.name)
def test_repeated_signal_saves_a_checkpoint_and_stops_the_run(stop_signal):
    process = start_command(f"{LONG_RUN} -o a.h5 --checkpoint-every 0.2s")
    wait_until(list_checkpoints)
    initial_progress = read_progress()
    time.sleep(0.05)
    for _ in range(3):
        process.send_signal(stop_signal)
        time.sleep(0.002)
    expected_exit_code = 130 if stop_signal == signal.SIGINT else 75
    assert stop_signal.name in wait_for_exit(process, expected_exit_code)
    assert read_progress() > initial_progress and not Path("a.h5").exists()


@full
def test_signal_during_compilation_saves_a_checkpoint_and_stops_the_run(tmp_path):
    environment = {"PSIM_CACHE_DIR": str(tmp_path / "cache")}
    process = start_command(f"{ONE_SECOND_RUN} -o a.h5", env=environment)
    while "compiling" not in process.stderr.readline():
        assert process.poll() is None
    process.terminate()
    wait_for_exit(process, 75)
    # The engine's code, which would be far larger than any other entry, was not awaited.
    assert (
        list_checkpoints()
        and max(path.stat().st_size for path in tmp_path.glob("cache/*")) < 30_000
    )


BACKGROUND_COMPILATION_SCRIPT = """
import os, time
from pathlib import Path
from perceptron_sim.execution.processes import compile_in_background

def compile_kernels():
    Path(f"{os.getpid()}.started").touch()
    time.sleep(100)

for key, child_count in (("first", 1), ("first", 1), ("second", 2)):
    with compile_in_background(key, 2, compile_kernels):
        time.sleep(0.1)
        while len(list(Path().glob("*.started"))) < child_count:
            time.sleep(0.01)
"""


@full
@pytest.mark.skipif(sys.platform != "linux", reason="psim forks only on Linux")
def test_background_compilation_forks_once_per_key_and_is_not_awaited(tmp_path):
    environment = os.environ | {"PSIM_CACHE_DIR": str(tmp_path / "cache")}
    command = [sys.executable, "-c", BACKGROUND_COMPILATION_SCRIPT]
    subprocess.run(command, env=environment, check=True, timeout=60)
    child_pids = [int(path.stem) for path in tmp_path.glob("*.started")]
    assert len(child_pids) == 2 and not any(map(psutil.pid_exists, child_pids))


@full
def test_run_continues_if_fork_fails(monkeypatch, tmp_path):
    def raise_blocking_io_error():
        raise BlockingIOError

    monkeypatch.setattr(os, "fork", raise_blocking_io_error)
    with monkeypatch.context() as patch:
        # Background compilation forks only for an uncached key, and before numba is imported.
        patch.delitem(sys.modules, "numba", raising=False)
        patch.setenv("PSIM_CACHE_DIR", str(tmp_path))
        with processes.compile_in_background("key", 2, print):
            pass
    sweep = {"lam": "0:0.3:40"}
    theory = perceptron_sim.solve_theory(scenario="output-noise", sweep=sweep, threads=2)
    assert theory.eps_g_theory.notnull().all()


@full
@pytest.mark.parametrize("output_flag", ["-o a.h5", ""])
def test_repeated_command_resumes_with_the_random_seed_of_its_checkpoint(psim, output_flag):
    psim(f"{ONE_SECOND_RUN} {output_flag} --time-limit 0.05s", code=75)
    checkpoint_path = list_checkpoints()[0]  # OUTPUT.TAG.checkpoint
    seed = checkpoint.read_header(checkpoint_path)["identity"].seed
    assert "not finished" in psim("show", str(checkpoint_path).rsplit(".", 2)[0]).stdout
    assert f"seed={seed}" in psim(f"{ONE_SECOND_RUN} {output_flag}").stderr
    (result_path,) = Path().iterdir()
    assert_same_run(load(result_path), simulate(lam=0.1, students=6, alphas=[1, 3000], seed=seed))


@full
def test_sweep_with_theory_completes_under_repeated_short_time_limits():
    options = {
        "inputs": "gaussian",
        "n": 50,
        "students": 9000,
        "means_only": True,
        "no_theory": False,
        "sweep": {"lam": "0:0.3:6"},
        "alpha_max": 20,
    }
    stop_count = 0
    while not Path("a.h5").exists():
        try:
            simulate(**options, output="a.h5", time_limit="0.001s", threads=1 + stop_count % 3)
        except perceptron_sim.PsimError:
            stop_count += 1
    assert stop_count > 6
    assert_same_run(load("a.h5"), simulate(**options))


def test_mismatched_or_corrupt_checkpoint_is_rejected_and_preserved(psim):
    psim(f"{LONG_RUN} -o a.h5 --time-limit 0.01s --seed 1", code=75)
    (path,) = list_checkpoints()
    original_bytes = path.read_bytes()
    assert "another configuration" in psim(f"{LONG_RUN} -o a.h5 --seed 2", code=2).stderr
    assert "another configuration" in psim(f"{SHORT_RUN} -o a.h5", code=2).stderr
    assert path.read_bytes() == original_bytes
    truncated_bytes = original_bytes[:-100]
    modified_bytes = original_bytes[:40_000] + b"x" + original_bytes[40_001:]
    for corrupt_bytes in (truncated_bytes, modified_bytes):
        path.write_bytes(corrupt_bytes)
        assert "damaged" in psim(f"{LONG_RUN} -o a.h5 --seed 1", code=2).stderr
        assert path.read_bytes() == corrupt_bytes
    psim(f"{LONG_RUN} -o a.h5 --time-limit 0.01s --seed 1 --force", code=75)
    psim(f"{SHORT_RUN} -o a.h5 --force")
    assert not list_checkpoints()


def test_existing_output_is_overwritten_only_with_force(psim):
    command_line = f"{SHORT_RUN} -o a.h5"
    psim(command_line)
    original_bytes = Path("a.h5").read_bytes()
    assert "already holds" in psim(f"{command_line} --threads 1 --time-limit 1h").stderr
    for flags in ("--lam 0.2", "--seed 1", "--students 7", "--means-only", "--alphas 1"):
        assert "--force" in psim(f"{command_line} {flags}", code=2).stderr
    assert Path("a.h5").read_bytes() == original_bytes
    Path("notes.h5").write_text("text")
    assert "not a psim result" in psim(f"{SHORT_RUN} -o notes.h5", code=2).stderr
    assert Path("notes.h5").read_text() == "text"
    with h5py.File("a.h5") as reader:  # its file lock must not prevent the replacement
        psim(f"{command_line} --force")
        assert reader.attrs["seed"] != load("a.h5").attrs["seed"]


@full
def test_concurrent_jobs_with_the_same_output_both_save_their_results():
    first_process = start_command(f"{ONE_SECOND_RUN} --lam 0.2 -o a.h5 --threads 1")
    # The configuration is logged after the check that the output does not exist.
    assert "output-noise" in first_process.stderr.readline()
    first_process.send_signal(signal.SIGSTOP)
    wait_for_exit(start_command(f"{SHORT_RUN} --lam 0.3 -o a.h5"))
    first_process.send_signal(signal.SIGCONT)
    assert "kept as" in wait_for_exit(first_process)
    assert load("a.h5").attrs["lam"] == 0.3
    assert [load(path).attrs["lam"] for path in Path().iterdir() if path.name != "a.h5"] == [0.2]


@pytest.fixture(params=["quota", "full disk"])
def limited_storage(request, tmp_path):
    """A directory, and a function that runs a command which has insufficient space in it.

    The function expects exit code 1, and returns the command's stderr.
    """
    directory = tmp_path / "disk"
    directory.mkdir()

    def run_with_file_size_limit(command_line):
        set_limit = partial(resource.setrlimit, resource.RLIMIT_FSIZE, (9000, 9000))
        return wait_for_exit(start_command(command_line, preexec_fn=set_limit), 1)

    def run_with_full_disk(command_line):
        file_system = os.statvfs(directory)
        padding_path = directory / "padding"
        padding_path.write_bytes(bytes(file_system.f_bavail * file_system.f_frsize - 12288))
        try:
            return wait_for_exit(start_command(command_line), 1)
        finally:
            padding_path.unlink()

    if request.param == "quota":
        yield directory, run_with_file_size_limit
        return
    mount_command = ["mount", "-t", "tmpfs", "-o", "size=1m", "tmpfs", directory]
    if subprocess.run(mount_command, capture_output=True, check=False).returncode:
        pytest.skip("mounting a tmpfs requires root privileges")
    yield directory, run_with_full_disk
    subprocess.run(["umount", directory], check=True)


@full
def test_failed_write_preserves_the_existing_result_and_checkpoint(psim, limited_storage):
    directory, run_without_space = limited_storage
    psim(f"{SHORT_RUN} -o {directory}/a.h5")
    psim(f"{LONG_RUN} -o {directory}/b.h5 --time-limit 0.01s", code=75)
    original_contents = {path: path.read_bytes() for path in directory.iterdir()}
    stderr = run_without_space(f"{SHORT_RUN} -o {directory}/a.h5 --force --lam 0.2")
    assert "cannot write" in stderr
    stderr = run_without_space(f"{LONG_RUN} -o {directory}/b.h5 --checkpoint-every 0.01s")
    assert "cannot write the checkpoint" in stderr
    assert {path: path.read_bytes() for path in directory.iterdir()} == original_contents


@full
def test_progress_is_log_lines_on_a_pipe_and_a_bar_on_a_terminal():
    process = start_command(f"{LONG_RUN} -o a.h5 --threads 1")
    while " left" not in (line := process.stderr.readline()):
        assert process.poll() is None and "\r" not in line
    process.terminate()
    assert len(wait_for_exit(process, 75).splitlines()) == 1
    controller_fd, terminal_fd = pty.openpty()
    termios.tcsetwinsize(terminal_fd, (24, 80))
    process = start_command(f"{ONE_SECOND_RUN} -o b.h5", stderr=terminal_fd)
    assert process.wait() == 0
    assert "%|" in os.read(controller_fd, 10**5).decode(errors="replace")


def get_signal_handlers():
    return [signal.getsignal(number) for number in (signal.SIGINT, signal.SIGTERM, signal.SIGUSR1)]


def test_simulate_installs_no_signal_handlers_and_can_be_interrupted():
    signal.signal(signal.SIGINT, signal.default_int_handler)  # a background job inherits SIG_IGN
    initial_handlers = get_signal_handlers()
    handlers_during_run = []

    def interrupt_run():
        wait_until(list_checkpoints)
        handlers_during_run.extend(get_signal_handlers())
        os.kill(os.getpid(), signal.SIGINT)

    threading.Thread(target=interrupt_run).start()
    with pytest.raises(KeyboardInterrupt):
        simulate(alphas=[1e7], students=2, output="a.h5", checkpoint_every="0.2s")
    assert handlers_during_run == initial_handlers and read_progress() > 0


@full
def test_simulate_gives_the_same_result_in_a_forked_process():
    code = (
        "import multiprocessing, perceptron_sim\n"
        "def compute_error(seed):\n"
        "    result = perceptron_sim.simulate(scenario='output-noise', alphas=[1], seed=seed)\n"
        "    return result.eps_g_mean.item()\n"
        "expected = compute_error(1)\n"
        "pool = multiprocessing.get_context('fork').Pool(2)\n"
        "assert pool.map(compute_error, [1, 1]) == [expected, expected]\n"
    )
    subprocess.run([sys.executable, "-c", code], check=True, timeout=120)


def test_keyboard_interrupt_during_thread_startup_stops_the_worker(monkeypatch):
    futures = []

    def submit_and_interrupt(function):
        futures.append(submit_to_daemon_thread(function))
        raise KeyboardInterrupt

    monkeypatch.setattr(simulation, "submit_to_daemon_thread", submit_and_interrupt)
    with pytest.raises(KeyboardInterrupt):
        simulate(alphas=[1e7], students=2, output="a.h5")
    (future,) = futures
    future.result(timeout=5)
