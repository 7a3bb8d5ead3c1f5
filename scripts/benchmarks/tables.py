"""The section that times the loading of a 45 MB table against pandas' parsing of that file."""

import warnings
from functools import partial
from pathlib import Path

import numpy as np
import pandas
from timing import collect_minimum_times, start_table, time_call

from perceptron_sim.data.examples import read_data
from perceptron_sim.data.source import TableOptions

FILE_SIZE = 45e6  # bytes
CLASS_NAMES = np.array(["ant", "bee", "cat"])
# The number of input columns, and a function (rng, shape) that draws their values.
TABLES = {
    "wide, 17 digits": (784, lambda rng, shape: rng.normal(size=shape)),
    "wide, integers to 255": (784, lambda rng, shape: rng.integers(256, size=shape)),
    "tall, 17 digits": (10, lambda rng, shape: rng.normal(size=shape)),
    "tall, 3 decimals": (10, lambda rng, shape: rng.normal(size=shape).round(3)),
}


def write_table(path, column_count, draw_inputs, has_text_labels):
    """Write a CSV file of about FILE_SIZE bytes, and return its number of rows."""
    rng = np.random.default_rng(0)

    def draw_frame(row_count):
        frame = pandas.DataFrame(draw_inputs(rng, (row_count, column_count))).add_prefix("x")
        classes = rng.integers(len(CLASS_NAMES), size=row_count)
        return frame.assign(label=CLASS_NAMES[classes] if has_text_labels else classes)

    row_size = len(draw_frame(100).to_csv(index=False, header=False)) / 100
    row_count = round(FILE_SIZE / row_size)
    draw_frame(row_count).to_csv(path, index=False)
    return row_count


def parse_with_pandas(path):
    with warnings.catch_warnings(action="ignore"):  # pandas 3.1 deprecates float_precision
        return pandas.read_csv(path, float_precision="round_trip")


def benchmark_table_loading():
    """Time `read_data` and `pandas.read_csv` on CSV files of several shapes."""
    title = f"Loading a 45 MB CSV file, with pandas {pandas.__version__}: seconds"
    print_row = start_table(title, "table", "rows × inputs", "labels", "read_csv", "psim", "ratio")
    path = Path("table.csv")
    for name, (column_count, draw_inputs) in TABLES.items():
        for label_type in ("numbers", "text"):
            row_count = write_table(path, column_count, draw_inputs, label_type == "text")
            pandas_seconds, psim_seconds = collect_minimum_times(
                partial(time_call, parse_with_pandas, path),
                partial(time_call, read_data, path, False, False, TableOptions()),
                repeat_count=5,
            )
            shape, ratio = f"{row_count:,} × {column_count}", psim_seconds / pandas_seconds
            print_row(name, shape, label_type, pandas_seconds, psim_seconds, ratio)
