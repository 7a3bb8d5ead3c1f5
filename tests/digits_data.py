"""A real data set for the tests of `--data`.

It is scikit-learn's copy of the handwritten digits of E. Alpaydin and C. Kaynak.
"""

from helpers import simulate
from sklearn.datasets import load_digits

X, Y = load_digits(return_X_y=True)
TRAIN_COUNT = 1400
# The start of a command line. The name of the data file must follow.
DATA_COMMAND = "data --students 3 --alphas 1,5 --seed 1 --data"


def split_digits(x=X, y=Y % 2):
    """Return the training and test arrays by name. The default label is the digit's parity."""
    return {
        "x_train": x[:TRAIN_COUNT],
        "y_train": y[:TRAIN_COUNT],
        "x_test": x[TRAIN_COUNT:],
        "y_test": y[TRAIN_COUNT:],
    }


def simulate_data_file(path="d.npz", **options):
    """Simulate the scenario `data` on the file at `path`, by default with 3 students to α = 5."""
    defaults = {"scenario": "data", "data": path, "students": 3, "alphas": [1, 5]}
    return simulate(**defaults | options)
