"""A copy of the package with added files, which a test runs as a contributor would."""

import re
import shutil
from pathlib import Path

from helpers import ROOT, start_command, wait_for_exit

from perceptron_sim import load


def copy_package_with_files(source_by_path):
    """Copy the package to the working directory, where `python -m` finds it, and add files."""
    shutil.copytree(ROOT / "perceptron_sim", "perceptron_sim")
    for path, source in source_by_path.items():
        Path("perceptron_sim", path).write_text(source)


def read_documented_files():
    """Return by path each code block of docs/contributing.md that names a file of the package."""
    text = (ROOT / "docs/contributing.md").read_text()
    return dict(re.findall(r"```py\n# perceptron_sim/(\S+)\n(.*?)```", text, re.S))


def run_simulation(line):
    """Run `psim LINE` in a subprocess, which imports the copy, and return its result."""
    wait_for_exit(start_command(f"{line} --seed 1 --force -o a.h5"))
    return load("a.h5")
