"""Writes the files of this directory. Run it here, with release 3.0.0 on the path."""

import json
import re
import subprocess
import sys
from pathlib import Path

import numpy as np

import perceptron_sim

assert perceptron_sim.__version__ == "3.0.0"
SMALL = "--alphas 1,2,4 --students 4 --quiet --force"
TASKS = f"committee --switch 1.5,3 --similarity 0.4 --head-rate 1 --n 20 {SMALL} --seed 1"
PASSAGES = f"regression --sweep sigma=0.1,0.5 --passage r>0.8 --passage q>5 --n 20 {SMALL} --seed 2"
RATES = f"regression --teacher erf --rule gradient --sweep units=1,8,16 --n 20 {SMALL} --seed 3"
BATCHES = f"regression --rate 0.1 --n 20 {SMALL} --seed 4"
COMMANDS = [
    f"{TASKS} -o tasks.h5",
    *(f"{TASKS} --shard {k}/2 -o tasks-shard-{k}.h5" for k in range(2)),
    f"{PASSAGES} -o passages.h5",
    *(f"{PASSAGES} --shard {k}/3 -o passages-shard-{k}.h5" for k in range(3)),
    f"{RATES} -o derived-rates.h5",
    *(f"{RATES} --shard {k}/2 -o derived-rates-shard-{k}.h5" for k in range(2)),
    f"{BATCHES} --sweep batch=3,12 -o batches.h5",
    f"{BATCHES} --batch 5 -o whole-batches.h5",
    f"data --data plain.csv {SMALL} --seed 5 -o table.h5",
    f"data --data row-ids.csv {SMALL} --seed 5 -o table-with-ids.h5",
    f"regression --teacher sign --activation linear --n 20 {SMALL} --seed 6 -o sign-teacher.h5",
]

inputs = np.random.default_rng(0).normal(size=(40, 4)).round(2)
rows = [",".join([*map(str, row), "yes" if row[0] > 0 else "no"]) for row in inputs]
Path("plain.csv").write_text("\n".join(["a,b,c,d,answer", *rows]) + "\n")
numbered_rows = (f"{index},{row}" for index, row in enumerate(rows, 1))
Path("row-ids.csv").write_text("\n".join(["id,a,b,c,d,answer", *numbered_rows]) + "\n")
for command in COMMANDS:
    code = "import sys; sys.argv[0] = 'psim'; from perceptron_sim.cli import main; main()"
    subprocess.run([sys.executable, "-c", code, *command.split()], check=True)

docs = Path(perceptron_sim.__file__).parents[1] / "docs"
examples = {
    name: re.findall(r"^```(sh|python)\n(.*?)^```", (docs / name).read_text(), re.M | re.S)
    for name in ("tutorial.md", "rules.md", "studies.md")
}
Path("examples.json").write_text(json.dumps(examples, indent=1) + "\n")
