"""The general ODE system, which averages the model's own step over quasi-Monte Carlo nodes.

qmc_quadrature.py uses it as a theory, and the stability analysis takes the noise of order 1/N from
it. The notation is that of multi_unit.py.
"""

import math
from itertools import product
from typing import NamedTuple

import numpy as np
from numpy.typing import ArrayLike

from ...arrays import Array
from ...kernels.elementwise import ElementwiseEvaluator
from ...metrics.validity import has_kink
from ...model.model import Model
from ...model.order_parameters import OrderParameters
from ...quadrature.losses import LossEvaluator
from ...quadrature.nodes import build_lattice_nodes, build_sobol_nodes
from ...quadrature.normal import cdf
from .multi_unit import MultiUnitSystem, Overlaps, UpdateAverages, symmetric_sqrt

# The relative tolerance of each ODE step on the first node set.
_STEP_TOLERANCE = 1e-4
# If the update is discontinuous, an average jumps by a node's weight when that node crosses the
# discontinuity. The tolerances are relaxed by these multiples of the jump. With smaller multiples
# the ODE steps shrink without improving the accuracy.
_GRAM_JUMP_FACTOR = 10
_NON_GRAM_JUMP_FACTOR = 0.1
# The relative displacement over which enough nodes cross a discontinuity to give a derivative.
_MIN_DISPLACEMENT_WITH_JUMPS = 0.05
# Enlarges the difference steps of the Jacobian, so that they span many such jumps.
_JACOBIAN_STEP_FACTOR = 3e6
# The largest standard deviation of the lattice nodes, for a continuous and a discontinuous update.
_MAX_NODE_STD = 2.0
_MAX_NODE_STD_WITH_JUMPS = 1.4
# log₂ of the smallest number of nodes for each cluster.
_MIN_NODE_POWER = 10
# The dimensions of a node for label flips, target noise and ties. Weight noise takes one more.
_NOISE_DIMENSION_COUNT = 3
# The number of values that are processed at once, which fit in the L2 cache.
_CHUNK_SIZE = 2**16
# Fields whose relative difference is below this count as linearly dependent.
_SINGULAR_VALUE_CUTOFF = 1e-7
# Fields whose relative difference is below this count as tied in an argmax.
_TIE_TOLERANCE = 1e-9


class _NodeChunk(NamedTuple):
    """A subset of the quadrature nodes. The last axis of each array indexes the nodes."""

    normals: Array  # standard normals for the teacher's fields, and then for the student's
    weights: Array
    noise: dict[str, ArrayLike]  # the step's random inputs, by name
    weight_noise_normals: Array
    tie_breakers: Array  # [unit, node]: among tied units, the one with the largest value is chosen
    teacher_responses: dict[int, Array]  # a cache, by cluster index

    @staticmethod
    def from_nodes(
        field_count: int, nodes: Array, weights: Array, tie_breakers: Array
    ) -> "_NodeChunk":
        """Split `nodes` [dimension, node] into `field_count` normals and the noise variables."""
        flip_normals, noise_normals, tie_normals = nodes[field_count:][:_NOISE_DIMENSION_COUNT]
        noise: dict[str, ArrayLike] = {
            "flip_uniform": cdf(flip_normals),
            "normal": noise_normals,
            "label_tie_bit": tie_normals > 0,
            "output_tie_bit": tie_normals > 0,
        }
        return _NodeChunk(nodes[:field_count].copy(), weights, noise, nodes[-1], tie_breakers, {})


class QMCSystem(MultiUnitSystem):
    """The general equations, with averages over fixed nodes."""

    max_evaluations = 30_000
    max_relative_error = 0.02
    divergence_exponent = 10.0

    def __init__(
        self, model: Model, initial_student: OrderParameters, node_set: int, node_power: int
    ) -> None:
        """Generate about 2^`node_power` nodes, and compile the model's step.

        `node_set` is 1 or 2. Set 2 has different nodes and a finer ODE tolerance, so that the
        difference between the two solutions includes both sources of error.
        """
        super().__init__(model, initial_student, _STEP_TOLERANCE / node_set**2)
        step = model.step
        self.node_set = node_set
        self.node_power = node_power
        self.variable_scales = self.variable_scales * _JACOBIAN_STEP_FACTOR
        # An implicit method does not converge on the jumps of a classifier's output, but discrete
        # steps with rescaling or auxiliary vectors are stiff.
        has_fast_modes = step.has_name("rescaling") or bool(step.auxiliary_vectors)
        self.is_stiff = not _uses_discrete_output(model) or (model.is_discrete and has_fast_modes)
        self.teacher_field_count = model.teacher_field_count
        fields_per_unit = len(step.vector_names) if step.reads_auxiliary_fields else 1
        self.student_field_count = model.parameters.units * fields_per_unit
        field_count = self.teacher_field_count + self.student_field_count
        self.node_chunks = self._build_node_chunks(field_count, field_count)
        self._increment_chunks: list[_NodeChunk] = []  # built by `compute_finite_size_terms`
        if _may_be_discontinuous(model):
            self._relax_tolerances(max(chunk.weights.max() for chunk in self.node_chunks))
        self.evaluate_step = self._build_step_evaluator()

    def _build_step_evaluator(self) -> ElementwiseEvaluator:
        """Return a function that computes the vectors' updates and the scalars' changes."""
        step = self.model.step
        input_names = [*self.node_chunks[0].noise, "alpha", "response", "field", "unit"]
        input_names += ["argmax_index", "max_field", "partition"]
        input_names += ["q", "norm_gap", "overlap", "orthogonal_norm2"]
        input_names += [state.name for state in step.states]
        input_names += [f"{name}_field" for name in step.vector_names]
        if self.model.student.name == "real":
            input_names.append("output")
        output_names = *step.update_names, "bias_change", *step.state_change_names
        return ElementwiseEvaluator(self.model, step, output_names, input_names)

    def _build_node_chunks(self, field_count: int, values_per_node: int) -> list[_NodeChunk]:
        """Return nodes for `field_count` normals and the noise, in chunks that fit the cache.

        `values_per_node` is the number of values that the caller computes at each node.
        """
        model = self.model
        # Every cluster is evaluated on all nodes, so there are fewer nodes if there are many.
        power_reduction = int(math.log2(len(model.mixture.clusters))) // 2
        power = max(self.node_power - power_reduction, _MIN_NODE_POWER)
        nodes, weights = _generate_nodes(model, field_count, power, self.node_set)
        node_count, rng = len(weights), np.random.default_rng(self.node_set)
        tie_breakers = rng.random((model.parameters.units, node_count))
        chunk_count = min(math.ceil(values_per_node * node_count / _CHUNK_SIZE), node_count)
        splits = (
            np.array_split(array, chunk_count, axis=-1) for array in (nodes, weights, tie_breakers)
        )
        return [_NodeChunk.from_nodes(field_count, *arrays) for arrays in zip(*splits, strict=True)]

    def _relax_tolerances(self, jump: float) -> None:
        """Relax the ODE tolerances to cover a quadrature discontinuity of size `jump`.

        The added tolerance is relative for G, which limits the step size while the error decays. It
        is absolute for A and θ, which may be close to 0.
        """
        components, gram, scalars = self.symmetry.initial_overlaps
        is_gram = self.symmetry.pack(Overlaps(0 * components, np.ones_like(gram), 0 * scalars))
        norm = math.sqrt(min(self.model.initial_q or 1, 1))
        self.relative_jump_tolerance = _GRAM_JUMP_FACTOR * jump * is_gram
        self.absolute_jump_tolerance = _NON_GRAM_JUMP_FACTOR * jump * norm * (1 - is_gram)
        self.min_displacement = _MIN_DISPLACEMENT_WITH_JUMPS

    def create_restarted(self, initial_student: OrderParameters) -> "QMCSystem":
        return QMCSystem(self.model, initial_student, self.node_set, self.node_power)

    def enter_stage(self, stage: int) -> None:
        super().enter_stage(stage)
        self.evaluate_step.enter_stage(stage, n=math.inf)
        self.losses = LossEvaluator(self.model, stage)
        for chunk in (*self.node_chunks, *self._increment_chunks):
            chunk.teacher_responses.clear()

    def compute_averages(self, student: Overlaps, alpha: float) -> UpdateAverages:
        teacher_count, field_count = self.teacher_field_count, self.student_field_count
        vector_count, update_count = len(student.gram), len(self.model.step.vector_names)
        components = student.axis_components[:field_count]
        free_components = components[:, teacher_count:]  # on the axes that no teacher unit has
        # Each field that the step reads needs one normal. All else follows by regression.
        gram = student.gram[:field_count, :field_count]
        free_factor = symmetric_sqrt(free_components @ free_components.T + gram)
        field_factor = np.hstack([components[:, :teacher_count], free_factor])
        student_inputs = self._compute_student_quantities(student) | {"alpha": alpha}

        centre_products = np.zeros(student.axis_components.shape)
        normal_products = np.zeros((vector_count, field_factor.shape[1]))
        second_moment = np.zeros((vector_count, vector_count))
        scalar_changes = np.zeros(student.scalars.shape)
        clusters = enumerate(self.model.mixture.clusters)
        for chunk, (cluster_index, cluster) in product(self.node_chunks, clusters):
            centre, probability, spread, _ = cluster
            fields = spread * field_factor @ chunk.normals
            fields += (components @ centre)[:, None]
            outputs = self._evaluate_chunk(chunk, cluster_index, fields, student, student_inputs)
            means = probability * (outputs @ chunk.weights)
            delta = outputs[:update_count].reshape(vector_count, -1)
            weighted_delta = chunk.weights * delta
            centre_products += np.outer(means[:update_count], centre)
            normal_products += probability * spread * (weighted_delta @ chunk.normals.T)
            second_moment += probability * spread**2 * (weighted_delta @ delta.T)
            scalar_changes += means[update_count:]

        inverse_factor = np.linalg.pinv(free_factor, _SINGULAR_VALUE_CUTOFF, hermitian=True)
        slopes = normal_products[:, teacher_count:] @ inverse_factor
        noise_products = np.hstack([normal_products[:, :teacher_count], slopes @ free_components])
        return UpdateAverages(
            axis_products=centre_products + noise_products,
            slopes=slopes @ np.eye(field_count, vector_count),
            second_moment=second_moment,
            scalar_changes=scalar_changes,
        )

    def compute_finite_size_terms(self, student: Overlaps, alpha: float) -> tuple[Array, Array]:
        """Return N times what a finite N adds to the variables' drift, and to their covariance.

        With ζ the example on the F axes and w = Lz its product with the W vectors' residuals, N
        times one example's change is δζᵀ for A, and δwᵀ + wδᵀ + spread²·δδᵀ·(|z|² + χ²)/N for G.
        The χ² has N − F − W degrees of freedom, whereas the ODE takes the last factor as 1.
        """
        from scipy.sparse import csr_array

        vector_count, axis_count = student.axis_components.shape
        orbits, orbit_sizes = self.symmetry.orbit_indices, self.symmetry.orbit_sizes
        # This matrix applies `symmetry.pack` to many columns at once.
        element_weights = self.symmetry.nonzero_mask / orbit_sizes[orbits]
        packing_matrix = csr_array((element_weights, (orbits, np.arange(len(orbits)))))
        if not self._increment_chunks:
            self._increment_chunks = self._build_node_chunks(axis_count + vector_count, len(orbits))
        residual_factor = symmetric_sqrt(student.gram)  # L
        student_inputs = self._compute_student_quantities(student) | {"alpha": alpha}

        mean, second_moment = np.zeros(len(orbit_sizes)), np.zeros((len(orbit_sizes),) * 2)
        gram_drift = 0 * student.gram
        clusters = enumerate(self.model.mixture.clusters)
        for chunk, (cluster_index, cluster) in product(self._increment_chunks, clusters):
            centre, probability, spread, _ = cluster
            node_count, z = len(chunk.weights), chunk.normals[axis_count:]
            zeta = np.array(centre)[:, None] + spread * chunk.normals[:axis_count]
            w = spread * residual_factor @ z
            fields = (student.axis_components @ zeta + w)[: self.student_field_count]
            outputs = self._evaluate_chunk(chunk, cluster_index, fields, student, student_inputs)
            delta, scalar_changes = np.split(outputs.reshape(-1, node_count), [vector_count])
            component_changes = (delta[:, None] * zeta).reshape(-1, node_count)
            # The packing symmetrises 2δwᵀ to δwᵀ + wδᵀ.
            gram_changes = (delta[:, None] * (2 * w + spread**2 * delta)).reshape(-1, node_count)
            increments = packing_matrix @ np.vstack(
                [component_changes, gram_changes, scalar_changes]
            )
            mean += probability * increments @ chunk.weights
            second_moment += probability * (increments * chunk.weights) @ increments.T
            excess = np.square(z).sum(axis=0) - len(chunk.normals)  # |z|² + ⟨χ²⟩ − N
            gram_drift += probability * spread**2 * (delta * excess * chunk.weights) @ delta.T
        drift = Overlaps(0 * student.axis_components, gram_drift, 0 * student.scalars)
        return self.symmetry.pack(drift), second_moment - np.outer(mean, mean)

    def _evaluate_chunk(
        self,
        chunk: _NodeChunk,
        cluster_index: int,
        fields: Array,
        student: Overlaps,
        student_inputs: dict[str, ArrayLike],
    ) -> Array:
        """Evaluate the learning step at the quadrature nodes of `chunk`, for one input cluster.

        Args:
            fields: the pre-activations V·ξ/√N of the student's vectors V, as [vector, node].
            student: the student's overlaps, and its scalars such as the bias.
            student_inputs: the step's inputs that are the same for all examples.

        Returns:
            The coefficient of the input in each vector's update, followed by the rate of change of
            each scalar, as [output, unit, node].
        """
        response = self._get_teacher_response(chunk, cluster_index)
        field_inputs = self._compute_field_quantities(fields, student.scalars, chunk.tie_breakers)
        return self.evaluate_step(
            response=response, **field_inputs, **chunk.noise, **student_inputs
        )

    def _get_teacher_response(self, chunk: _NodeChunk, cluster_index: int) -> Array:
        """Return the teacher's response at each node in a cluster. It is cached within a stage."""
        if cluster_index not in chunk.teacher_responses:
            centre, _, spread, _ = self.model.mixture.clusters[cluster_index]
            count = self.teacher_field_count
            fields = np.array(centre)[:count, None] + spread * chunk.normals[:count]
            if self.model.step.has_name("omega"):
                noise = spread * chunk.weight_noise_normals
                fields = self.losses.compute_noisy_fields(fields, noise)
            chunk.teacher_responses[cluster_index] = self.losses.compute_total_response(
                fields, self.model.cluster_targets[cluster_index]
            )
        return chunk.teacher_responses[cluster_index]

    def _compute_student_quantities(self, student: Overlaps) -> dict[str, ArrayLike]:
        """Return the step's inputs that depend only on the student, by name, each as [unit, 1]."""
        unit_count = self.model.parameters.units
        components = student.axis_components[:unit_count]
        squared_residuals = student.gram.diagonal()[:unit_count, None]
        orthogonal_norm2 = (
            np.square(components[:, 1:]).sum(axis=1, keepdims=True) + squared_residuals
        )
        q = np.square(components[:, :1]) + orthogonal_norm2
        quantities: dict[str, ArrayLike] = {
            "q": q,
            "norm_gap": 1 - q,
            "unit": np.arange(unit_count)[:, None],
            "overlap": components[:, :1],
            "orthogonal_norm2": orthogonal_norm2,
        }
        for state, values in zip(self.model.step.states, student.scalars[1:], strict=True):
            quantities[state.name] = values[:, None]
        return quantities

    def _compute_field_quantities(
        self, vector_fields: Array, scalars: Array, tie_breakers: Array
    ) -> dict[str, ArrayLike]:
        """Return the step's inputs that follow from the fields, including reductions over units.

        Args:
            vector_fields: the vectors' fields without the bias, as [vector, node].
            scalars: the biases and states, as [1 + state, unit].
            tie_breakers: as in `_NodeChunk`.
        """
        required_names = self.evaluate_step.input_names
        blocks = np.split(vector_fields, self.student_field_count // self.model.parameters.units)
        fields = blocks[0] + scalars[0, :, None]
        quantities: dict[str, ArrayLike] = {"field": fields}
        for name, block in zip(self.model.step.vector_names, blocks, strict=False):
            quantities[f"{name}_field"] = block
        if "output" in required_names:
            return quantities | {"output": self.losses.compute_output(fields, scalars[1:, :, None])}
        quantities["max_field"] = max_field = fields.max(axis=0)
        if "partition" in required_names:
            quantities["partition"] = self.losses.compute_partition_function(fields, max_field)
        if "argmax_index" in required_names:
            is_tied = fields >= max_field - _TIE_TOLERANCE * np.abs(max_field)
            quantities["argmax_index"] = np.where(is_tied, tie_breakers, -1).argmax(axis=0)
        return quantities


def _generate_nodes(model: Model, field_count: int, power: int, seed: int) -> tuple[Array, Array]:
    """Return about 2^`power` normal nodes [dimension, node], and their weights.

    The first `field_count` dimensions are for the fields, and the remaining ones for the noise.
    """
    noise_count = _NOISE_DIMENSION_COUNT + model.step.has_name("omega")
    if any(model.get_schedule_values("lam")):
        # A label flip is a discontinuity along one noise dimension, and needs twice the nodes.
        return build_sobol_nodes(field_count + noise_count, power + 1, seed)
    max_std = _MAX_NODE_STD_WITH_JUMPS if _may_be_discontinuous(model) else _MAX_NODE_STD
    return build_lattice_nodes(field_count, noise_count, power, seed, max_std)


def _uses_discrete_output(model: Model) -> bool:
    """Return whether the update may depend on the sign or the argmax of the student's fields."""
    return model.student.name == "sign" or model.step.reads_any("argmax_index")


def _may_be_discontinuous(model: Model) -> bool:
    """Return whether the update may jump as a field changes, as any user-defined rule may."""
    g = model.activation.g
    return (
        _uses_discrete_output(model)
        or model.rule.function.is_user_defined
        or (g is not None and has_kink(g))
    )
