"""Writes the files of this folder. Run it here, with release 2.0.0 on the path."""

import json
import re
import subprocess
import sys
from pathlib import Path

import numpy as np

import perceptron_sim

assert perceptron_sim.__version__ == "2.0.0"
SMALL = "--alphas 1,2,4 --students 4 --quiet --force"
UNITS = f"committee --teacher relu --sweep units=2,3 --rate 0.3 --n 20 {SMALL} --seed 1"
STATE = "output-noise --inputs gaussian --n 20 --rule rules.py:annealing"
RESULTS = [  # each with the exit code that it ends with
    (f"{UNITS} -o units.h5", 0),
    *((f"{UNITS} --shard {k}/3 -o shard-{k}.h5", 0) for k in range(3)),
    (f"committee --sweep teacher_units=2,4 --n 20 {SMALL} --seed 2 -o default-rate.h5", 0),
    (f"regression --teacher erf --teacher-units 2 --n 20 {SMALL} --seed 8 -o start.h5", 0),
    (f"committee --n 12 --save-weights {SMALL} --seed 3 -o weights.h5", 0),
    (f"data --data classes.npz {SMALL} --seed 4 -o classes.h5", 0),
    (f"data --data amounts.npz {SMALL} --seed 5 -o amounts.h5", 0),
    (f"{STATE} {SMALL} --seed 6 -o state.h5", 0),
    (f"regression --sweep rate=0.5,30 --n 20 {SMALL} --seed 7 -o failed.h5", 1),
    ("theory --scenario committee --teacher-units 4 --alphas 1,2,4 --force -o theory.h5", 0),
]  # fmt: skip
RULES = """from perceptron_sim import learning_rule


@learning_rule(state={"gain": 1.0})
def annealing(h, gain, speed=0.5):
    wrong = 1.0 if h <= 0 else 0.0
    return gain * wrong, speed * gain * (2 * wrong - gain)
"""

Path("rules.py").write_text(RULES)
x = np.random.default_rng(0).normal(size=(60, 8)).round(2)
np.savez("classes.npz", x_train=x, y_train=x[:, 0] > 0.5)
np.savez("amounts.npz", x_train=x, y_train=x[:, 0] + x[:, 1] + 0.5)
for line, exit_code in RESULTS:
    code = "import sys; sys.argv[0] = 'psim'; from perceptron_sim.cli import main; main()"
    assert subprocess.run([sys.executable, "-c", code, *line.split()]).returncode == exit_code

docs = Path(perceptron_sim.__file__).parents[1] / "docs"
examples = {
    name: re.findall(r"^```(sh|python)\n(.*?)^```", (docs / name).read_text(), re.M | re.S)
    for name in ("tutorial.md", "rules.md")
}
Path("examples.json").write_text(json.dumps(examples, indent=1) + "\n")
