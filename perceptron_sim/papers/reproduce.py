"""Run and draw the figures of `psim reproduce`: four from the papers, and five others."""

import logging
from collections.abc import Sequence
from pathlib import Path

from xarray import Dataset

from ..config.config_file import apply_config_file
from ..config.options import ParsedOptions
from ..config.resolution import resolve_configuration
from ..errors import BadInput, format_suggestion
from ..execution import destination
from ..execution.cancellation import StopController
from ..execution.job import run_to_file
from ..plots import style
from ..results.dataset import load_dataset
from .figures import FIGURES

log = logging.getLogger(__name__)


def reproduce_figures(
    names: Sequence[str], output_directory: Path, options: ParsedOptions, stop: StopController
) -> dict[str, list[Dataset]]:
    """Run and draw the figures `names`, by default all, and return the datasets of each.

    A complete result in `output_directory` is reused. `options` override the config files.
    """
    for name in names:
        if name not in FIGURES:
            raise BadInput(f"there is no figure {name!r}; {format_suggestion(name, FIGURES)}")
    try:
        output_directory.mkdir(parents=True, exist_ok=True)
    except OSError as error:
        raise BadInput(f"cannot create directory {output_directory}: {error.strerror}") from error
    # All runs are validated before the first one starts.
    runs_by_figure = {}
    for name in names or FIGURES:
        _, config_names = FIGURES[name]
        runs_by_figure[name] = [
            _prepare_run(config_name, output_directory, options) for config_name in config_names
        ]
    datasets = {}
    for name, runs in runs_by_figure.items():
        paths = [
            output.path if output.is_complete else run_to_file(output, run_options, stop)[1]
            for output, run_options in runs
        ]
        datasets[name] = [*map(load_dataset, paths)]
        draw_figure, _ = FIGURES[name]
        png_path = output_directory / f"{name}.png"
        with style.create_figure(png_path, png_path.with_suffix(".pdf")) as figure:
            draw_figure(figure, *datasets[name])
        log.info("wrote %s and .pdf", png_path)
    return datasets


def get_config_directory() -> Path:
    """Return the directory of the figures' configs: inside an installed package, or beside it."""
    package_directory = Path(__file__).parents[1]
    installed_directory = package_directory / "figures"
    if installed_directory.is_dir():
        return installed_directory
    return package_directory.parent / "configs/figures"


def _prepare_run(
    config_name: str, output_directory: Path, options: ParsedOptions
) -> tuple[destination.Destination, ParsedOptions]:
    """Validate a config with `options`. Return the run's destination and the merged options."""
    config_path = get_config_directory() / f"{config_name}.toml"
    run_options = apply_config_file({"config": config_path, **options})
    configuration = resolve_configuration(run_options)
    output_path, force = output_directory / f"{config_name}.h5", run_options.get("force", False)
    return destination.resolve_destination(configuration, output_path, force), run_options
