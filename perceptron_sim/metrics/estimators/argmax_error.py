"""The error of an argmax student, as the sum of the probabilities of predicting each wrong class.

For each wrong class, a line is drawn through each quasi-Monte Carlo node, in the direction in which
that class's field gains fastest on the correct class's. The wrong class has the largest field on
one interval of the line, whose probability is computed exactly, however far in the tail it lies.

In the kernel, `j` is the index of a node and `k` that of a standard normal coordinate.
"""

import math

import numpy as np
from numpy import float64

from ...arrays import Array
from ...jit.kernel import load_kernel
from ...jit.primitives import for_each_lane
from ...jit.records import Array1, Array2, Array3, KernelArguments, KernelProgram
from ...jit.special import normal_cdf
from ...model.mixture import Cluster
from ...model.model import Model
from ...model.order_parameters import OrderParameters
from ...quadrature.losses import LossEvaluator
from .closed_forms import compute_regularized_covariance
from .quasi_monte_carlo import QuasiMonteCarloEstimator, draw_nodes

# Replaces a relative slope of 0, where two fields keep their order along the entire line.
_MIN_SLOPE = 1e-150
# The number of nodes never falls below this, however many classes and clusters share them.
_MIN_NODES = 4


class ArgmaxEstimator(QuasiMonteCarloEstimator):
    """Quasi-Monte Carlo quadrature in which one dimension is integrated analytically."""

    method = "quasi-Monte Carlo on lines"
    priority = 50
    tolerance = 0.03

    def supports_model(self, model: Model) -> bool:
        return model.student.name == "argmax"

    def estimate_on_nodes(
        self,
        losses: LossEvaluator,
        students: OrderParameters,
        clusters: list[Cluster],
        node_count: int,
        key: int,
    ) -> Array:
        model = losses.model
        # Each node is used for every wrong class in every cluster, so fewer nodes are needed.
        line_count = len(clusters) * (model.parameters.units - 1)
        node_count = max(node_count // line_count, _MIN_NODES)
        nodes = draw_nodes(model.parameters.units, node_count, key).normal
        centres = np.array([cluster.centre for cluster in clusters])
        spreads = np.array([cluster.spread for cluster in clusters])
        means = np.einsum("skx,cx->csk", students.axis_components, centres) + students.bias
        # In units of its spread, every cluster has the same covariance.
        means /= spreads[:, None, None]
        max_means = np.abs(means).max(axis=0)
        covariance = compute_regularized_covariance(students, max_means, np.ones(()))
        factors = np.linalg.cholesky(covariance).astype(float)
        eps_g = np.zeros(len(students.bias))
        for cluster, mean in zip(clusters, means, strict=True):
            target_class = int(losses.compute_target(nodes, cluster.label))
            eps_g += cluster.weight * _run_kernel(mean, factors, nodes, target_class)
        return np.array([eps_g, eps_g])


ESTIMATOR = ArgmaxEstimator()


class _ArgmaxArguments(KernelArguments):
    """A student's fields are means + factor · normals, and each node is one vector of normals."""

    means: Array2[float64]  # [student, unit]
    factors: Array3[float64]  # [student, unit, normal], each lower triangular
    nodes: Array2[float64]  # [normal, node]
    target_class: int
    errors: Array1[float64]  # the output, [student]

    # Scratch arrays.
    centred_fields: Array2[float64]  # [unit, node]: the fields minus their means
    slopes: Array1[float64]  # [unit]: the derivative of each field along the line
    positions: Array1[float64]  # [node]: the node's coordinate along its line
    # [node]: the interval on which the wrong class has the largest field, relative to the node.
    lower_bounds: Array1[float64]
    upper_bounds: Array1[float64]


def _run_kernel(means: Array, factors: Array, nodes: Array, target_class: int) -> Array:
    """Return each student's probability of predicting a class other than `target_class`."""
    args = _ArgmaxArguments(
        means=np.ascontiguousarray(means),
        factors=np.ascontiguousarray(factors),
        nodes=np.ascontiguousarray(nodes),
        target_class=target_class,
        errors=np.zeros(len(means)),
        centred_fields=np.empty(nodes.shape),
        slopes=np.empty(len(nodes)),
    )
    args.positions, args.lower_bounds, args.upper_bounds = np.empty((3, nodes.shape[1]))
    load_kernel("the multiclass error estimator", _build_program)(args)
    return args.errors


def _build_program() -> KernelProgram:
    return KernelProgram(_estimate_student_errors, _ArgmaxArguments)


def _estimate_student_errors(args: _ArgmaxArguments) -> None:
    """Add each student's probability of predicting each wrong class to `args.errors`."""
    unit_count, node_count = args.nodes.shape
    for student in range(len(args.errors)):
        factor = args.factors[student]
        for unit in range(unit_count):
            fields = args.centred_fields[unit]
            fields[:] = 0.0
            for k in range(unit + 1):
                for_each_lane(_add_scaled, node_count, (fields, args.nodes[k], factor[unit, k]))
        for wrong_class in range(unit_count):
            if wrong_class != args.target_class:
                args.errors[student] += _estimate_class_probability(
                    args, args.means[student], factor, wrong_class
                )


def _estimate_class_probability(
    args: _ArgmaxArguments, means: Array, factor: Array, wrong_class: int
) -> float:
    """Return the probability that `wrong_class` has the largest field, as a mean over the lines.

    `means` and `factor` are one student's, and `args.centred_fields` must hold its fields.
    """
    unit_count, node_count = args.nodes.shape
    wrong_fields = args.centred_fields[wrong_class]
    target_fields = args.centred_fields[args.target_class]
    norm = _compute_slopes(args.slopes, factor, wrong_class, args.target_class)
    for_each_lane(
        _project_node, node_count, (args.positions, wrong_fields, target_fields, 1 / norm)
    )
    args.lower_bounds[:], args.upper_bounds[:] = -math.inf, math.inf
    is_bounded_above = False
    for unit in range(unit_count):
        relative_slope = args.slopes[wrong_class] - args.slopes[unit]
        comparison = args.centred_fields[unit], wrong_fields, means[unit] - means[wrong_class]
        if relative_slope < 0:
            inverse_slope = 1 / min(relative_slope, -_MIN_SLOPE)
            for_each_lane(
                _update_upper_bound, node_count, (args.upper_bounds, *comparison, inverse_slope)
            )
            is_bounded_above = True
        elif unit != wrong_class:
            inverse_slope = 1 / max(relative_slope, _MIN_SLOPE)
            for_each_lane(
                _update_lower_bound, node_count, (args.lower_bounds, *comparison, inverse_slope)
            )
    # From here on, each bound is replaced by the probability that lies above it.
    for_each_lane(_compute_tail_probability, node_count, (args.lower_bounds, args.positions))
    if is_bounded_above:
        for_each_lane(_compute_tail_probability, node_count, (args.upper_bounds, args.positions))
    total = 0.0
    for j in range(node_count):
        if is_bounded_above:
            total += max(args.lower_bounds[j] - args.upper_bounds[j], 0.0)
        else:
            total += args.lower_bounds[j]
    return total / node_count


def _compute_slopes(slopes: Array, factor: Array, wrong_class: int, target_class: int) -> float:
    """Fill `slopes` with each unit's derivative along the line of `wrong_class`.

    The line's direction is factor[wrong_class] − factor[target_class]. Return that vector's norm.
    """
    norm2 = 0.0
    for k in range(len(slopes)):
        norm2 += (factor[wrong_class, k] - factor[target_class, k]) ** 2
    norm = math.sqrt(norm2)
    for unit in range(len(slopes)):
        total = 0.0
        for k in range(unit + 1):
            total += factor[unit, k] * (factor[wrong_class, k] - factor[target_class, k])
        slopes[unit] = total / norm
    return norm


def _add_scaled(j: int, sums: Array, values: Array, factor: float) -> None:
    sums[j] += factor * values[j]


def _project_node(
    j: int, positions: Array, wrong_fields: Array, target_fields: Array, inverse_norm: float
) -> None:
    """Set `positions[j]` to the coordinate of node `j` along the line through it."""
    positions[j] = (wrong_fields[j] - target_fields[j]) * inverse_norm


def _update_lower_bound(
    j: int, bounds: Array, fields: Array, wrong_fields: Array, mean_gap: float, inverse_slope: float
) -> None:
    """Raise `bounds[j]` to where the wrong class's field rises above another unit's `fields`."""
    crossing = (fields[j] - wrong_fields[j] + mean_gap) * inverse_slope
    bounds[j] = crossing if crossing > bounds[j] else bounds[j]


def _update_upper_bound(
    j: int, bounds: Array, fields: Array, wrong_fields: Array, mean_gap: float, inverse_slope: float
) -> None:
    """Lower `bounds[j]` to where the wrong class's field falls below another unit's `fields`."""
    crossing = (fields[j] - wrong_fields[j] + mean_gap) * inverse_slope
    bounds[j] = crossing if crossing < bounds[j] else bounds[j]


def _compute_tail_probability(j: int, bounds: Array, positions: Array) -> None:
    """Replace `bounds[j]`, which is relative to `positions[j]`, by the normal tail above it."""
    bounds[j] = normal_cdf(-(positions[j] + bounds[j]))
