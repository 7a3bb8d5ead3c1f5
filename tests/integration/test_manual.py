"""The examples in the README and in docs/ run, and the wheel works outside the repository."""

import os
import re
import subprocess
import sys
import zipfile
import zlib
from pathlib import Path

import nbclient
import nbformat
import pytest
from helpers import ROOT, full, run_examples

from perceptron_sim.config.options import OPTIONS, format_flag
from perceptron_sim.model.rule import RULE_INPUTS
from perceptron_sim.papers.figures import FIGURES

EXAMPLE_PAGES = (
    pytest.param("README.md", marks=full),
    pytest.param("docs/tutorial.md", marks=full),
    pytest.param("docs/rules.md", marks=full),
    pytest.param("docs/studies.md", marks=full),
    "docs/format.md",
)
NOTEBOOK_PAGES = ("docs/tutorial.md", "docs/rules.md")


def read_code_blocks(page):
    """Return (language, code) for each `sh` or `python` block of the Markdown file `page`."""
    return re.findall(r"^```(sh|python)\n(.*?)^```", (ROOT / page).read_text(), re.M | re.S)


@full
@pytest.mark.parametrize("page", EXAMPLE_PAGES)
def test_documented_examples_run(page):
    """The blocks run in order. `console` blocks install software or submit jobs, so are skipped."""
    run_examples(read_code_blocks(page))


def test_every_option_and_rule_input_is_documented():
    options_page = (ROOT / "docs/options.md").read_text()
    rules_page = (ROOT / "docs/rules.md").read_text()
    assert [name for name in OPTIONS if f"`{format_flag(name)}" not in options_page] == []
    assert [name for name in RULE_INPUTS if f"`{name}`" not in rules_page] == []


def list_anchors(page):
    """Return the anchors that GitHub derives from the headings of the Markdown file `page`."""
    text = re.sub(r"^```.*?^```", "", page.read_text(), flags=re.M | re.S)
    headings = re.findall(r"^#+ (.*)", text, re.M)
    return {re.sub(r"[^\w\- ]", "", heading.lower()).replace(" ", "-") for heading in headings}


def find_broken_links(page):
    """Return the relative links in the Markdown file `page` whose file or anchor does not exist."""
    broken_links = []
    for link in re.findall(r"\]\(([^):]+)\)", page.read_text()):
        path, _, anchor = link.partition("#")
        target = page.parent / path if path else page
        if not target.exists() or (anchor and anchor not in list_anchors(target)):
            broken_links.append(link)
    return broken_links


def test_files_and_anchors_of_relative_links_exist():
    for page in (*ROOT.glob("*.md"), *(ROOT / "docs").glob("*.md")):
        assert find_broken_links(page) == [], page.name


def test_control_link_check_finds_a_missing_file_and_a_missing_anchor():
    page = Path("a.md")
    links = "[1](#the-α-grid) [2](a.md#the-α-grid) [3](b.md) [4](a.md#grid) [5](#comment)"
    page.write_text(f"# The α grid\n{links}\n```sh\n# comment\n```\n")
    assert find_broken_links(page) == ["b.md", "a.md#grid", "#comment"]


@full
def test_python_examples_run_in_a_jupyter_kernel(tmp_path, monkeypatch):
    monkeypatch.delenv("MPLBACKEND")
    cell_sources = [
        code
        for page in NOTEBOOK_PAGES
        for language, code in read_code_blocks(page)
        if language == "python"
    ]
    # The rule's constant is unique, so that its kernel is not in the cache.
    rule = f"lambda: {zlib.crc32(bytes(tmp_path))}"
    cell_sources.append(
        f"psim.simulate(scenario='clustered', rule={rule}, alpha_max=500, no_theory=True);"
    )
    cells = [nbformat.v4.new_code_cell(source) for source in cell_sources]
    notebook = nbclient.execute(nbformat.v4.new_notebook(cells=cells))
    outputs = [output for cell in notebook.cells for output in cell.outputs]
    text = "".join(output.get("text", "") for output in outputs)
    assert "compiling" in text and "%|" in text and "Warning" not in text
    assert sum("image/png" in output.get("data", ()) for output in outputs) == 1


@full
@pytest.mark.parametrize(
    ("figure_names", "claim_count"),
    [(list(FIGURES)[:1], 19), ([], 22)],
    ids=["first figure", "all figures"],
)
def test_reproduce_runs_from_a_wheel_outside_the_repository(tmp_path, figure_names, claim_count):
    subprocess.run(
        [sys.executable, "-m", "hatchling", "build", "-t", "wheel", "-d", tmp_path],
        cwd=ROOT,
        check=True,
    )
    with zipfile.ZipFile(next(tmp_path.glob("*.whl"))) as wheel:
        wheel.extractall("site")
    code = "import perceptron_sim.cli as cli; assert '/site/' in cli.__file__; cli.main()"
    process = subprocess.run(
        [sys.executable, "-c", code, "reproduce", *figure_names, "-o", "figures"],
        env=os.environ | {"PYTHONPATH": str(tmp_path / "site")},
        capture_output=True,
        text=True,
        check=False,
    )
    assert process.returncode == 0, process.stderr
    assert process.stdout.count("holds") == claim_count and "FAILS" not in process.stdout
    for name in figure_names or FIGURES:
        for suffix in (".png", ".pdf"):
            assert Path(f"figures/{name}{suffix}").stat().st_size > 10_000
        assert list(Path("figures").glob(f"{name}*.h5"))
