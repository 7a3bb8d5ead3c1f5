"""Names that other software uses for psim's options, and the hint that each one gets.

A synonym is never accepted, since its meaning often differs in detail. This one table serves flags,
config keys, Python keywords and the names in --sweep, --schedule and --set.
"""

from collections.abc import Callable, Container

# What each option that a synonym points to means, as the hint explains it.
OPTION_MEANINGS = {
    "activation": "the student's activation function",
    "alpha_max": "the length of training, in examples per input dimension",
    "anneal": "the α at which the learning rate has decayed to half",
    "average": "the α from which the weights are averaged",
    "batch": "the mini-batch size; updates are summed, not averaged",
    "bias_rate": "the learning rate of a bias, relative to that of the weights",
    "clusters": "the number of input clusters",
    "data": "a file of examples",
    "decay": "weight decay, divided by N in each step",
    "device": "cpu or gpu",
    "lam": "the probability that a label is flipped",
    "n": "the input dimension N",
    "omega": "noise on the teacher's weights, as an overlap; 1 is none",
    "output": "the file to write",
    "q0": "the initial squared norm of the weights, divided by N",
    "r0": "the initial overlap with the teacher",
    "rate": "the learning rate",
    "rule": "the learning rule",
    "schedule": "piecewise-constant values of a parameter",
    "seed": "the random seed",
    "sigma": "the standard deviation of Gaussian noise on the target",
    "students": "the number of independent runs",
    "teacher_units": "the number of the teacher's hidden units",
    "threads": "the number of CPU threads",
    "training_set": "the size of a fixed training set, in examples per input dimension",
    "units": "the number of the student's hidden units",
}
# Each row has synonyms, and the options that they may mean. Both are separated by spaces.
_SYNONYM_ROWS = (
    ("lr learning_rate step_size stepsize gamma", "rate"),
    ("lr_decay lr_schedule scheduler", "anneal schedule"),
    ("runs n_runs num_runs trials repeats repetitions replicas realizations", "students"),
    ("realisations ensemble seeds", "students"),
    ("samples n_samples num_samples", "students alpha_max training_set"),
    ("noise noise_level", "lam omega sigma"),
    ("label_noise output_noise", "lam sigma"),
    ("weight_noise input_noise", "omega"),
    ("target_noise noise_std", "sigma"),
    ("lambda", "lam decay"),
    ("weight_decay wd l2 ridge regularization regularisation", "decay"),
    ("batch_size batchsize minibatch mini_batch bs", "batch"),
    ("dim dims dimension dimensions input_dim input_size features n_features d", "n"),
    ("hidden hidden_units hidden_size hidden_dim neurons width", "units teacher_units"),
    ("k student_units", "units"),
    ("m", "teacher_units"),
    ("alpha max_alpha steps max_steps iterations iters max_iter", "alpha_max"),
    ("epochs examples", "alpha_max training_set"),
    ("train_size", "training_set"),
    ("gpu cuda cpu", "device"),
    ("jobs n_jobs workers cores cpus", "threads"),
    ("algorithm optimizer optimiser loss learning_rule", "rule"),
    ("nonlinearity transfer_function", "activation"),
    ("init init_scale", "q0 r0"),
    ("bias", "bias_rate"),
    ("polyak", "average"),
    ("classes n_classes num_classes", "clusters"),
    ("dataset", "data"),
    ("random_seed random_state", "seed"),
    ("out outfile", "output"),
)
OPTIONS_BY_SYNONYM = {
    synonym: option_names.split()
    for synonyms, option_names in _SYNONYM_ROWS
    for synonym in synonyms.split()
}


def format_synonym_hint(
    key: str, valid_names: Container[str], format_name: Callable[[str], str] = str
) -> str | None:
    """Return "did you mean …?" with the options that `key` is a synonym of, each one explained.

    Args:
        key: an unknown name, as `options.normalize_key` spells it.
        valid_names: the options that may be proposed.
        format_name: spells an option's name as the user would type it.

    Returns:
        The hint, or None if `key` is not a synonym of any of `valid_names`.
    """
    candidates = [
        f"{format_name(name)} ({OPTION_MEANINGS[name]})"
        for name in OPTIONS_BY_SYNONYM.get(key, ())
        if name in valid_names
    ]
    if not candidates:
        return None
    *leading, last = candidates
    return f"did you mean {', '.join(leading)} or {last}?" if leading else f"did you mean {last}?"
