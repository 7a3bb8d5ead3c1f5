"""The reference implementation of docs/model.md, against which the engines are verified.

It transcribes the equations directly, in float64 and without optimisation, and shares no code with
the package. Vectors are arrays [student, unit or axis, component].
"""

from dataclasses import dataclass, field

import numpy as np
from scipy import special, stats

# For each activation, g and its derivative. The derivative is None if no rule needs it. For "sign"
# and "reversed_wedge", g is the value whose sign is the label.
FUNCTIONS = {
    "sign": (lambda u: u, None),
    "linear": (lambda u: u, np.ones_like),
    "erf": (lambda u: special.erf(u / np.sqrt(2)), lambda u: 2 * stats.norm.pdf(u)),
    "relu": (lambda u: np.maximum(u, 0), lambda u: 1.0 * (u > 0)),
    "square": (np.square, lambda u: 2 * u),
    "reversed_wedge": (lambda u: u * (1.5 - u) * (1.5 + u), None),
    "soft": (np.tanh, lambda u: 1 - np.tanh(u) ** 2),
    "tanh": (np.tanh, lambda u: 1 - np.tanh(u) ** 2),
    "he2": (lambda u: (u * u - 1) / np.sqrt(2), lambda u: np.sqrt(2) * u),
    "he3": (lambda u: (u**3 - 3 * u) / np.sqrt(6), lambda u: (3 * u * u - 3) / np.sqrt(6)),
}
MIN_NONZERO_Q = 1e-20  # a smaller Q is the rounding error of J = 0


def dot(x, y):
    """Return the scalar product over the last axis."""
    return (x * y).sum(axis=-1)


def orthonormalize(vectors, *spanning_vectors):
    """Project the span of `spanning_vectors` out of `vectors`, and rescale to squared length N.

    Each argument is an array [student, component].
    """
    if spanning_vectors:
        basis = np.linalg.qr(np.stack(spanning_vectors, axis=2))[0]
        coefficients = np.einsum("sik,si->sk", basis, vectors)
        vectors = vectors - np.einsum("sik,sk->si", basis, coefficients)
    return vectors * np.sqrt(vectors.shape[1] / dot(vectors, vectors))[:, None]


def optimal_weight(x, r, one_minus_r2, lam, omega):
    """Return the optimal weight function at the normalised aligned field `x` and overlap `r`."""
    s = np.sqrt(1 - omega**2 + omega**2 * one_minus_r2)
    t = omega * r * x / s
    with np.errstate(all="ignore"):
        density = np.exp(-t * t / 2) / np.sqrt(2 * np.pi)
        noisy_ratio = density / (lam + (1 - 2 * lam) * special.ndtr(t))
        # For λ = 0 the ratio is φ(t)/Φ(t), which erfcx evaluates without underflow.
        noiseless_ratio = np.sqrt(2 / np.pi) / special.erfcx(-t / np.sqrt(2))
        ratio = np.where(lam > 0, noisy_ratio, noiseless_ratio)
    return (1 - 2 * lam) * omega * one_minus_r2 / s * ratio


def strip_file_name(function_name):
    """Return NAME from a user-defined function's "FILE:NAME". A built-in name is unchanged."""
    return function_name.rpartition(":")[2]


@dataclass
class ReferenceSimulation:
    """Independent students of one model, each with its teacher and its examples.

    The fields are psim's options of the same names, except `tie_tolerance`. Call
    `initialize_students`, then `train_students` or `learn_example`, and then `compute_observables`
    and `sample_errors`.
    """

    rule: str
    n: int
    inputs: str = "binary"
    teacher: str = "sign"
    activation: str | None = None
    teacher_units: int = 1
    units: int | None = None
    lam: float = 0.0
    omega: float = 1.0
    sigma: float = 0.0
    rho: float = 0.0
    eta: float = 0.0
    balance: float = 0.5
    clusters: int = 2
    cluster: list = field(default_factory=list)
    q0: float = 0.0
    r0: float | str = 0.0
    assume_lam: float | None = None
    assume_omega: float | None = None
    adapt_rate: float = 0.5
    rate: float = 1.0
    anneal: float = np.inf
    anneal_power: float = 1.0
    decay: float = 0.0
    drift: float = 0.0
    bias_rate: float = 0.0
    normalize: bool = False
    lam_schedule: tuple = ()
    schedule: dict = field(default_factory=dict)
    training_set: float = 0.0
    order: str = "random"
    teacher_gram: list | None = None
    teacher_overlap: float = 0.0
    teacher_head: float | list = 1.0
    head: float | list = 1.0
    head_rate: float = 0.0
    start: dict | None = None
    switch: tuple = ()
    tasks: int = 1
    similarity: float = 0.0
    batch: int = 1
    momentum: float = 0.0
    average: float = np.inf
    tie_tolerance: float = 1e-11  # a field below this fraction of the student's norm counts as 0

    # The model

    def __post_init__(self):
        self.rule, self.teacher = strip_file_name(self.rule), strip_file_name(self.teacher)
        self.has_cluster_labels = self.teacher == "cluster"
        self.has_cluster_pair = self.rho > 0 and self.clusters == 2
        clusters = self._list_clusters()
        centre_length = max(len(cluster["centre"]) for cluster in clusters)
        if self.has_cluster_labels:
            self.teacher_units = centre_length
        self._factorize_teacher_gram()
        self.axis_count = max(centre_length, self.teacher_units * self.tasks)
        self._tabulate_clusters(clusters)
        self._resolve_student_architecture()
        if self.lam_schedule:
            self.schedule = self.schedule | {"lam": self.lam_schedule}

    def _list_clusters(self):
        """Return the clusters in the format of the option `cluster`. There is at least one."""
        if self.has_cluster_pair:
            if self.has_cluster_labels:
                centre = np.array([self.rho])
            else:
                centre = self.rho * np.array([self.eta, np.sqrt(1 - self.eta**2)])
            return [
                {"centre": centre, "weight": self.balance},
                {"centre": -centre, "weight": 1 - self.balance},
            ]
        if self.rho:
            return [{"centre": centre} for centre in self.rho * np.eye(self.clusters)]
        return self.cluster or [{"centre": []}]

    def _factorize_teacher_gram(self):
        """Set `teacher_components`, the teachers' coordinates as an array [task, unit, axis]."""
        gram = np.array(self.teacher_gram or [1.0] * self.teacher_units, float)
        if gram.ndim == 1:
            gram = np.diag(gram) + self.teacher_overlap * (1 - np.eye(len(gram)))
        self.teacher_units = len(gram)
        self.tasks = max(self.tasks, 2 if self.switch else 1)
        task_gram = self.similarity + (1 - self.similarity) * np.eye(self.tasks)
        cholesky_factor = np.linalg.cholesky(np.kron(task_gram, gram))
        self.teacher_components = cholesky_factor.reshape(self.tasks, len(gram), -1)

    def _tabulate_clusters(self, clusters):
        """Store the centres, weights, spreads and labels of `clusters` as arrays."""
        self.cluster_centres = np.zeros((len(clusters), self.axis_count))
        for centre, cluster in zip(self.cluster_centres, clusters, strict=True):
            centre[: len(cluster["centre"])] = cluster["centre"]
        self.cluster_weights = np.array([cluster.get("weight", 1.0) for cluster in clusters])
        self.cluster_spreads = np.array([cluster.get("spread", 1.0) for cluster in clusters])
        default_labels = (1, -1) if len(clusters) == 2 else range(len(clusters))
        self.cluster_labels = np.array(
            [cluster.get("label", default_labels[index]) for index, cluster in enumerate(clusters)]
        )

    def _resolve_student_architecture(self):
        """Set `activation` and `units`, and encode the cluster labels as ±1 or as class indices."""
        classes = np.unique(self.cluster_labels)
        default_activation = self.teacher
        if self.has_cluster_labels:
            default_activation = "sign" if len(classes) == 2 else "argmax"
        self.activation = strip_file_name(self.activation or default_activation)
        class_indices = np.searchsorted(classes, self.cluster_labels)
        if self.activation == "sign":
            self.cluster_labels, self.units = 2 * class_indices - 1, 1
        elif self.activation == "argmax":
            self.cluster_labels, self.units = class_indices, len(classes)
        self.units = self.units or (1 if self.has_cluster_labels else self.teacher_units)

    @property
    def task_index(self):
        """The current task. Each switch is rounded down to the end of a batch."""
        switch_examples = self.batch * (np.round(np.array(self.switch) * self.n) // self.batch)
        return (self.example_index >= switch_examples).sum() % self.tasks

    def compute_teacher_vectors(self, task_index):
        """Return the teacher B of a task as an array [student, unit, component]."""
        components = self.teacher_components[task_index]
        return components @ self.axes[:, : components.shape[-1]]

    def _apply_schedule(self):
        """Set each scheduled parameter to its value at the current α."""
        alpha = self.example_index / self.n
        for name, stages in self.schedule.items():
            started_values = [value for start_alpha, value in stages if alpha >= start_alpha]
            setattr(self, name, started_values[-1])

    # Initialisation

    def initialize_students(self, student_count, seed):
        """Draw the axes, the initial weights and any training set. Return `self`."""
        self.rng = np.random.default_rng(seed)
        self.vector_shape = (student_count, self.n)
        self.example_index = 0  # the number of examples in completed batches
        self.index_in_batch = 0  # the number of examples in the current batch
        self.axes, orthogonal_vectors = self._draw_axes()
        self.weights = self._draw_initial_weights(orthogonal_vectors)
        self.initial_q = dot(self.weights, self.weights) / self.n
        self.bias = np.zeros((student_count, self.units))
        self.heads = np.zeros((self.tasks, student_count, self.units)) + self.head
        initial_state = 1.0 if self.rule == "self_annealing" else self.assume_lam or 0.0
        self.rule_state = np.full((student_count, self.units), initial_state)

        # These lists are ordered as weights, bias, heads and, in `batch_sums`, the rule's state.
        self.velocities = [0 * self.weights, 0 * self.bias, 0 * self.heads]
        self.batch_sums = [0, 0, 0, 0]
        self.average_sums = [0, 0, 0]
        self.averaged_step_count = 0

        self._apply_schedule()
        examples = [self.draw_example() for _ in range(round(self.training_set * self.n))]
        # The inputs [student, example, component] and labels [student, example], or an empty list.
        self.stored_examples = [np.stack(arrays, 1) for arrays in zip(*examples, strict=True)]
        return self

    def _draw_axes(self):
        """Draw `cluster_axis`. Return the axes, and for each unit a vector orthogonal to them."""
        self.cluster_axis = self.rng.choice([-1.0, 1.0], self.vector_shape)
        vectors = [self.cluster_axis] if self.has_cluster_pair else []
        while len(vectors) < self.axis_count + self.units:
            vectors.append(orthonormalize(self.draw_normals(), *vectors))
        if self.has_cluster_pair and not self.has_cluster_labels:
            # The first axis is the teacher, whose overlap with the cluster axis is η.
            sine = np.sqrt(1 - self.eta**2)
            vectors[:2] = (
                self.eta * vectors[0] + sine * vectors[1],
                sine * vectors[0] - self.eta * vectors[1],
            )
        return np.stack(vectors[: self.axis_count], 1), np.stack(vectors[self.axis_count :], 1)

    def _draw_initial_weights(self, orthogonal_vectors):
        """Return J at α = 0, from `start` or else from `q0` and `r0`."""
        teachers = self.compute_teacher_vectors(0)
        if self.r0 == "random":
            unit_directions = [orthonormalize(self.draw_normals()) for _ in range(self.units)]
            directions = np.stack(unit_directions, 1)
        else:
            paired_teachers = teachers[:, np.arange(self.units) % self.teacher_units]
            paired_teachers *= np.sqrt(self.n / dot(paired_teachers, paired_teachers))[..., None]
            directions = self.r0 * paired_teachers + np.sqrt(1 - self.r0**2) * orthogonal_vectors
        if not self.start:
            return np.sqrt(self.q0) * directions
        overlap_teacher = np.array(self.start["overlap_teacher"])
        overlap_student = np.array(self.start["overlap_student"])
        teacher_gram = self.teacher_components[0] @ self.teacher_components[0].T
        coefficients = overlap_teacher @ np.linalg.inv(teacher_gram)
        residual_factor = np.linalg.cholesky(overlap_student - coefficients @ overlap_teacher.T)
        return coefficients @ teachers + residual_factor @ orthogonal_vectors

    # Examples

    def draw_normals(self):
        """Return standard normals as an array [student, component]."""
        return self.rng.standard_normal(self.vector_shape)

    def draw_input(self):
        """Return an input ξ for each student, and the label of its cluster."""
        probabilities = self.cluster_weights / self.cluster_weights.sum()
        indices = self.rng.choice(len(probabilities), self.vector_shape[0], p=probabilities)
        mean = np.einsum("sf,sfi->si", self.cluster_centres[indices], self.axes) / np.sqrt(self.n)
        if self.inputs == "gaussian":
            xi = mean + self.cluster_spreads[indices, None] * self.draw_normals()
        else:
            xi = np.where(self.rng.random(self.vector_shape) < (1 + mean) / 2, 1.0, -1.0)
        return xi, self.cluster_labels[indices]

    def compute_rotated_teacher(self, overlap, direction):
        """Return the normalised teacher, rotated towards `direction` to the cosine `overlap`."""
        teacher_norm = self.teacher_components[0, 0, 0]
        teacher = self.compute_teacher_vectors(self.task_index)[:, 0] / teacher_norm
        return overlap * teacher + np.sqrt(1 - overlap**2) * orthonormalize(direction, teacher)

    def compute_target(self, xi, cluster_label, with_weight_noise=False, task_index=None):
        """Return the teacher's output before target noise, by default for the current task."""
        if self.has_cluster_labels:
            return cluster_label * 1.0
        if with_weight_noise and self.omega < 1:
            teachers = self.compute_rotated_teacher(self.omega, self.draw_normals())[:, None]
        else:
            task_index = self.task_index if task_index is None else task_index
            teachers = self.compute_teacher_vectors(task_index)
        fields = dot(teachers, xi[:, None]) / np.sqrt(self.n)
        fields = np.where(np.abs(fields) < self.tie_tolerance / 100, 0, fields)
        if self.teacher == "sign" and self.activation != "sign":
            fields = np.sign(fields)
        g, _ = FUNCTIONS[self.teacher]
        return dot(g(fields), np.array(self.teacher_head))

    def draw_sign(self, values):
        """Return the signs of `values`, with a random sign for each 0."""
        return np.where(values == 0, self.rng.choice([-1, 1], values.shape), np.sign(values))

    def draw_label(self, xi, cluster_label):
        """Return the training label of `xi`, with weight noise, target noise and output noise."""
        student_count = len(xi)
        target = self.compute_target(xi, cluster_label, with_weight_noise=True)
        target = target + self.sigma * self.rng.standard_normal(student_count)
        is_flipped = self.rng.random(student_count) < self.lam
        if self.activation == "argmax":
            class_offset = self.rng.integers(1, self.units, student_count)
            return (target + is_flipped * class_offset) % self.units
        if self.activation == "sign":
            return self.draw_sign(target) * (1 - 2 * is_flipped)
        return target

    def draw_example(self):
        """Return a new input and its training label for each student."""
        xi, cluster_label = self.draw_input()
        return xi, self.draw_label(xi, cluster_label)

    def draw_training_example(self):
        """Return the next example of the training set, or a new example if there is no such set."""
        if not self.stored_examples:
            return self.draw_example()
        inputs, labels = self.stored_examples
        student_count, set_size = labels.shape
        index_in_epoch = (self.example_index + self.index_in_batch) % set_size
        if index_in_epoch == 0:
            self.permutations = self.rng.random((student_count, set_size)).argsort(axis=1)
        indices = {
            "random": self.rng.integers(set_size, size=student_count),
            "shuffled": self.permutations[:, index_in_epoch],
            "fixed": index_in_epoch,
        }[self.order]
        students = np.arange(student_count)
        return inputs[students, indices], labels[students, indices]

    # The student's output

    def compute_fields(self, xi, weights, bias):
        """Return the fields [student, unit], with 0 for those within `tie_tolerance` of 0."""
        fields = dot(weights, xi[:, None]) / np.sqrt(self.n) + bias
        norms = np.sqrt(dot(weights, weights) / self.n)
        return np.where(np.abs(fields) < self.tie_tolerance * (norms + 1e-3), 0, fields)

    def compute_output(self, fields, head):
        """Return each student's output. Ties of a sign or an argmax are broken at random."""
        if self.activation == "sign":
            return self.draw_sign(fields[:, 0])
        if self.activation == "argmax":
            is_maximal = fields > fields.max(axis=1, keepdims=True) - self.tie_tolerance
            return np.where(is_maximal, self.rng.random(fields.shape), -1).argmax(axis=1)
        g, _ = FUNCTIONS[self.activation]
        return dot(g(fields), head)

    def compute_loss(self, xi, label, weights, bias, head):
        """Return the 0-1 loss of a classifier, or else half the squared error."""
        output = self.compute_output(self.compute_fields(xi, weights, bias), head)
        if self.activation in ("sign", "argmax"):
            return 1.0 * (output != label)
        return (output - label) ** 2 / 2

    # Learning

    def compute_weight_function(self, h, q):
        """Return the weight function F of a sign student's rule, at the aligned field `h`."""
        norm = np.sqrt(q)
        x = h / np.where(q > 0, norm, np.inf)
        one_minus_q = np.maximum(1 - q, 1e-30)
        lam_hat = np.minimum(self.rule_state, 0.5)
        match self.rule:
            case "hebb":
                return np.ones_like(x)
            case "perceptron":
                return 1.0 * (h <= 0)
            case "adatron":
                return -h * (h <= 0)
            case "logistic":
                return special.expit(-h)
            case "hinge":
                return 1.0 * (h < 1)
            case "self_annealing":
                return self.rule_state * (h <= 0)
            case "oracle":
                r = np.maximum(self.compute_observables()["r"], 1 / np.sqrt(self.n))[:, None]
                scale = np.where(q > 0, norm / r, 1)
                return scale * optimal_weight(x, r, 1 - r * r, self.lam, self.omega)
            case "optimal":
                lam = self.lam if self.assume_lam is None else self.assume_lam
                return optimal_weight(x, norm, one_minus_q, lam, self.assume_omega or self.omega)
            case "adaptive":
                return optimal_weight(x, norm, one_minus_q, lam_hat, 1.0)
            case "adaptive-omega":
                omega = np.minimum(1, np.cos(np.pi * lam_hat) / np.where(q > 0, norm, 1e-300))
                return optimal_weight(x, norm, one_minus_q, 0.0, omega)

    def apply_rule(self, fields, label):
        """Return the update coefficients of the weights, the head and the rule's state.

        Each is an array [student, unit], without the learning rate and the powers of N.
        """
        zeros, head = 0 * fields, self.heads[self.task_index]
        if self.activation == "sign":
            h, q = label[:, None] * fields, dot(self.weights, self.weights) / self.n
            weight_function = self.compute_weight_function(h, np.where(q > MIN_NONZERO_Q, q, 0))
            if self.rule == "self_annealing":
                state_delta = 0.5 * self.rule_state * (2 * (h <= 0) - self.rule_state)
            else:
                state_delta = self.adapt_rate * ((h <= 0) - self.rule_state)
            return weight_function * label[:, None], zeros, state_delta
        if self.activation == "argmax":
            one_hot = np.eye(self.units)
            if self.rule == "softmax":
                prediction = special.softmax(fields, axis=1)
            else:
                prediction = one_hot[self.compute_output(fields, head)]
            return one_hot[label.astype(int)] - prediction, zeros, zeros
        g, derivative = FUNCTIONS[self.activation]
        error = label[:, None]
        if self.rule != "correlation":
            error = error - self.compute_output(fields, head)[:, None]
        return error * head * derivative(fields), error * g(fields), zeros

    def learn_example(self, xi, label):
        """Add the example's updates to the current batch, and apply the batch if it is complete."""
        n, fields = self.n, self.compute_fields(xi, self.weights, self.bias)
        delta, head_delta, state_delta = self.apply_rule(fields, label)
        rate = self.rate / (1 + self.example_index / n / self.anneal) ** self.anneal_power
        updates = (
            rate * delta[..., None] * xi[:, None] / np.sqrt(n),
            self.bias_rate * rate * delta / n,
            self.head_rate * rate * head_delta / n,
            state_delta / n,
        )
        self.batch_sums = [
            total + update for total, update in zip(self.batch_sums, updates, strict=True)
        ]
        self.index_in_batch += 1
        if self.index_in_batch == self.batch:
            self._apply_batch()

    def _apply_batch(self):
        """Apply the summed updates with momentum, decay and normalisation. Start a new batch."""
        weight_velocity, bias_velocity, head_velocities = self.velocities
        head_velocity = head_velocities[self.task_index]
        weight_sum, bias_sum, head_sum, state_sum = self.batch_sums
        weight_velocity[...] = self.momentum * weight_velocity + weight_sum
        bias_velocity[...] = self.momentum * bias_velocity + bias_sum
        head_velocity[...] = self.momentum * head_velocity + head_sum

        self.weights = (1 - self.batch * self.decay / self.n) * self.weights + weight_velocity
        self.bias = self.bias + bias_velocity
        self.heads[self.task_index] += head_velocity
        self.rule_state = self.rule_state + state_sum
        if self.normalize:
            q = dot(self.weights, self.weights) / self.n
            self.weights *= np.sqrt(self.initial_q / q)[..., None]

        if self.example_index / self.n >= self.average:
            iterates = self.weights, self.bias, self.heads
            self.average_sums = [
                total + iterate for total, iterate in zip(self.average_sums, iterates, strict=True)
            ]
            self.averaged_step_count += 1
        self.batch_sums, self.index_in_batch = [0, 0, 0, 0], 0
        self.example_index += self.batch
        self._apply_schedule()

    def train_students(self, example_count):
        """Train on `example_count` examples. The teacher drifts after each batch. Return `self`."""
        for _ in range(example_count):
            drift = self.drift  # read before the end of the batch advances the schedule
            self.learn_example(*self.draw_training_example())
            if drift and not self.index_in_batch:
                normals = self.draw_normals()
                direction = np.sign(normals) if self.inputs == "binary" else normals
                overlap = 1 - self.batch * drift / self.n
                self.axes[:, 0] = self.compute_rotated_teacher(overlap, direction)
        return self

    # Observables

    def compute_averaged_student(self):
        """Return the averaged weights, bias and head, or the current ones before averaging."""
        if not self.averaged_step_count:
            return self.weights, self.bias, self.heads[self.task_index]
        weights, bias, heads = (total / self.averaged_step_count for total in self.average_sums)
        return weights, bias, heads[self.task_index]

    def compute_observables(self):
        """Return each student's order parameters, under the names of psim's datasets."""
        teachers = self.compute_teacher_vectors(self.task_index)
        overlap_student = np.einsum("ski,sli->skl", self.weights, self.weights) / self.n
        overlap_teacher = np.einsum("ski,smi->skm", self.weights, teachers) / self.n
        q = overlap_student[:, 0, 0]
        norm = np.sqrt(np.where(q > MIN_NONZERO_Q, q, np.inf))
        return {
            "q": q,
            "r": overlap_teacher[:, 0, 0] / norm / self.teacher_components[0, 0, 0],
            "d": dot(self.weights[:, 0], self.cluster_axis) / self.n / norm,
            "bias": self.bias,
            "heads": self.heads[self.task_index],
            "overlap_teacher": overlap_teacher,
            "overlap_student": overlap_student,
            # The names of the state in the adaptive rules and in self_annealing.
            "lam_hat": self.rule_state[:, 0],
            "gain": self.rule_state[:, 0],
        }

    def sample_errors(self):
        """Return each student's losses, under the names of psim's errors.

        "eps_t" is the mean over the training set. All others are the loss on a single new input, so
        only their means over students are comparable with psim's.
        """
        xi, cluster_label = self.draw_input()
        task_labels = []
        for task_index in range(self.tasks):
            target = self.compute_target(xi, cluster_label, task_index=task_index)
            task_labels.append(self.draw_sign(target) if self.activation == "sign" else target)
        task_losses = [
            self.compute_loss(xi, label, self.weights, self.bias, head)
            for label, head in zip(task_labels, self.heads, strict=True)
        ]
        student = self.weights, self.bias, self.heads[self.task_index]
        averaged_student = self.compute_averaged_student()
        errors = {
            "eps_g": task_losses[self.task_index],
            "eps_task": np.stack(task_losses, axis=1),
            "eps_averaged": self.compute_loss(xi, task_labels[self.task_index], *averaged_student),
            "eps_p": self.compute_loss(xi, self.draw_label(xi, cluster_label), *student),
        }
        if self.stored_examples:
            inputs, labels = self.stored_examples
            training_losses = [
                self.compute_loss(inputs[:, index], labels[:, index], *student)
                for index in range(labels.shape[1])
            ]
            errors["eps_t"] = np.mean(training_losses, axis=0)
        return errors
