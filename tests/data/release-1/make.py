"""Writes the files of this folder. Run it here, with release 1.0.0 on the path."""

import json
import subprocess
import sys
from pathlib import Path

import perceptron_sim

assert perceptron_sim.__version__ == "1.0.0"

RULES = ("hebb", "perceptron", "adatron", "oracle", "optimal", "adaptive", "adaptive-omega")
ENGINES = [
    {"inputs": "binary"},
    {"inputs": "gaussian"},
    {"inputs": "gaussian", "engine": "weights"},
]
MODELS = [{"rule": rule, "lam": 0.1} for rule in RULES] + [
    {"rule": "optimal", "omega": 0.9},
    {"rule": "hebb", "rho": 2, "eta": 0.2, "q0": 1},
    {"rule": "optimal", "lam": 0.1, "omega": 0.9, "rho": 1.5, "eta": -0.3},
    {"rule": "optimal", "lam": 0.05, "rate": 0.7, "anneal": 2, "decay": 0.3},
    {"rule": "oracle", "drift": 0.2},
    {"rule": "optimal", "lam_schedule": [[0, 0.3], [1.1, 0]]},
    {"rule": "optimal", "lam": 0.1, "assume_lam": 0.3, "assume_omega": 0.9},
    {"rule": "adaptive", "lam": 0.1, "assume_lam": 0.2, "adapt_rate": 2},
    {"rule": "rules.py:margin", "lam": 0.1, "set": {"kappa": 0.4}},
]
RUN = "output-noise --inputs gaussian --n 20 --alphas 1,2,4 --students 4 --quiet --force"
RESULTS = [
    f"{RUN} --seed 1 --sweep rule=adaptive,hebb --sweep lam=0.3,0.1 -o sweep.h5",
    *(f"{RUN} --seed 1 --sweep rule=adaptive,hebb --sweep lam=0.3,0.1 --shard {k}/3 -o shard-{k}.h5"
      for k in range(3)),
    f"{RUN} --seed 2 --means-only -o means.h5",
    f"{RUN} --seed 3 --rule rules.py:margin --set kappa=0.4 -o own-rule.h5",
    f"{RUN} --seed 4 -o seed-4.h5",
    f"{RUN} --seed 5 -o seed-5.h5",
    "merge seed-4.h5 seed-5.h5 --force -o pooled.h5",
    "clustered --n 12 --students 3 --alphas 1,2,4 --seed 6 --save-weights --force -o weights.h5",
    "theory --scenario adaptive --lam-schedule 0:0.2,2:0.1 --alphas 1,2,4 --force -o theory.h5",
]  # fmt: skip

Path("rules.py").write_text("def margin(x, kappa=0.5):\n    return 1.0 if x < kappa else 0.0\n")
for line in RESULTS:
    code = "import sys; sys.argv[0] = 'psim'; from perceptron_sim.cli import main; main()"
    subprocess.run([sys.executable, "-c", code, *line.split()], check=True)

curves = []
for model in MODELS:
    for engine in ENGINES:
        noise = {} if "lam_schedule" in model else {"lam": 0}
        options = {"scenario": "output-noise", "n": 1100, "students": 2, "alphas": [0.1, 3]}
        options |= {"seed": 1} | noise | model | engine
        run = perceptron_sim.simulate(**options)
        names = [name for name in ("r", "q", "d", "lam_hat", "eps_g_theory") if name in run]
        curves.append(json.dumps({"options": options} | {k: run[k].values.tolist() for k in names}))
Path("curves.json").write_text("[\n" + ",\n".join(curves) + "\n]\n")
