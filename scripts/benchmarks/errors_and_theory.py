"""The sections that time the error estimates and the theory, which add to a run's updates."""

from functools import partial

from timing import collect_minimum_times, start_table, time_call, time_simulation

import perceptron_sim

COMMITTEE = {"scenario": "committee"}
MULTICLASS = {"scenario": "multiclass"}
# A sign student whose teacher is a sum of three erf units.
SIGN_OF_COMMITTEE = {
    "scenario": "output-noise",
    "inputs": "gaussian",
    "rule": "perceptron",
    "teacher": "erf",
    "teacher_units": 3,
    "activation": "sign",
}
# The budget for the errors is the time of training, but at least this.
MIN_ERROR_BUDGET_SECONDS = 0.3


def benchmark_errors():
    """Time the error estimates, as the difference between recording 50 values of α and one."""
    columns = "job", "students", "training", "errors", "budget"
    print_row = start_table("Errors at 50 values of α: seconds", *columns)
    cases = [
        *((f"N = {n}", {"n": n}, (100, 1000)) for n in (4, 12, 20, 24, 40)),
        ("N = 5,000", {"n": 5000}, (8,)),
        ("weight noise, N = 20", {"n": 20, "omega": 0.9}, (100,)),
        ("clusters, N = 60", {"scenario": "clustered", "n": 60}, (100,)),
        ("cluster tails, N = 1000", {"scenario": "clustered", "rho": 4, "eta": 0.7}, (30,)),
        *(
            (f"committee, binary inputs, N = {n}", COMMITTEE | {"inputs": "binary", "n": n}, (100,))
            for n in (30, 200, 490)
        ),
        *((f"{count} classes", MULTICLASS | {"clusters": count}, (32,)) for count in (3, 10, 16)),
        ("2 + 2 tanh units", COMMITTEE | {"teacher": "tanh"}, (100,)),
        ("a perceptron learns 3 erf units", SIGN_OF_COMMITTEE, (100,)),
    ]
    for name, options, student_counts in cases:
        for student_count in student_counts:
            timer = partial(time_simulation, **options, students=student_count)
            total_seconds, training_seconds = collect_minimum_times(
                timer, partial(timer, alphas=[100]), repeat_count=2
            )
            error_seconds = max(total_seconds - training_seconds, 0.0)
            budget_seconds = max(training_seconds, MIN_ERROR_BUDGET_SECONDS)
            print_row(name, f"{student_count:,}", training_seconds, error_seconds, budget_seconds)


def benchmark_theory():
    """Time `solve_theory`, without and with the search for `theory_holds_until`."""
    columns = "model", "curves only", "with the validity limit at N = 1000"
    print_row = start_table("The theory to α = 100: seconds", *columns)
    models = {"the default job": {"scenario": "output-noise"}}
    for activation in ("erf", "relu", "tanh", "square", "he3"):
        for unit_count in (2, 8):
            options = COMMITTEE | {"teacher": activation, "teacher_units": unit_count}
            models[f"{unit_count} + {unit_count} {activation} units"] = options
    models["2 + 2 erf units with a bias"] = COMMITTEE | {"bias_rate": 1}
    models["2 + 2 relu units with a bias"] = COMMITTEE | {"bias_rate": 1, "teacher": "relu"}
    models["4 + 4 erf units with a bias"] = COMMITTEE | {"bias_rate": 1, "teacher_units": 4}
    models["2 relu units learn 2 tanh"] = COMMITTEE | {"teacher": "tanh", "activation": "relu"}
    models["a perceptron learns 3 erf units"] = SIGN_OF_COMMITTEE
    for class_count in (3, 8):
        models[f"{class_count} classes, softmax"] = MULTICLASS | {"clusters": class_count}
    for class_count in (3, 8):
        options = MULTICLASS | {"rule": "multiclass-perceptron", "clusters": class_count}
        models[f"{class_count} classes, the perceptron rule"] = options
    for name, options in models.items():
        time_theory = partial(time_call, perceptron_sim.solve_theory, **options, quiet=True)
        time_theory(alphas=[0.1])  # compiles the kernels
        print_row(name, time_theory(), time_theory(n=1000))
