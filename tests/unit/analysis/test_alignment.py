"""`align` reorders the student's units, and changes their signs, to match the teacher's."""

import numpy as np
import pytest
from helpers import full, simulate
from scipy.special import erf

from perceptron_sim import align, save

COMMITTEE = {"scenario": "committee", "r0": "random", "n": 30, "students": 12}


def compute_outputs(result, activation, fixed_heads):
    """Return each student's output on 50 fixed inputs, as [student, input].

    `fixed_heads` are the second-layer weights, unless `result` has learnt ones.
    """
    inputs = np.random.default_rng(0).normal(size=(result.sizes["component"], 50))
    fields = result.weights.values @ inputs / len(inputs) ** 0.5
    if "bias" in result:
        fields += result.bias.isel(alpha=-1).values[..., None]
    unit_outputs = {"erf": erf(fields / 2**0.5), "square": fields**2}[activation]
    heads = result.heads.isel(alpha=-1).values if "heads" in result else np.array(fixed_heads)
    return (heads[..., None] * unit_outputs).sum(axis=1)


def compute_residual_eigenvalues(result):
    """Return the eigenvalues of Q − R Rᵀ, which do not depend on the units' order and signs."""
    student_overlaps, teacher_overlaps = (
        result.overlap_student.values,
        result.overlap_teacher.values,
    )
    return np.linalg.eigvalsh(student_overlaps - teacher_overlaps @ teacher_overlaps.mT)


@pytest.mark.parametrize(
    ("activation", "extra_options"),
    [
        ("erf", {"units": 4}),
        pytest.param("erf", {"head": [1, -1, 2, 1]}, marks=full),
        pytest.param("erf", {"head": [1, 2], "teacher_units": 3}, marks=full),
        pytest.param("erf", {"units": 3, "head_rate": 1, "bias_rate": 1}, marks=full),
        pytest.param("square", {"head": [1, 0.5, 1], "bias_rate": 1}, marks=full),
    ],
    ids=str,
)
def test_alignment_preserves_student_outputs(activation, extra_options):
    result = simulate(
        **COMMITTEE | extra_options, teacher=activation, alphas=[3], save_weights=True
    )
    aligned = align(result)
    heads = extra_options.get("head", 1.0)
    np.testing.assert_allclose(
        compute_outputs(aligned, activation, heads),
        compute_outputs(result, activation, heads),
        atol=1e-12,
    )
    # Control: the weights do change, unless no two units have interchangeable heads.
    assert not aligned.weights.equals(result.weights) or heads == [1, 2]


def test_aligned_overlaps_reproduce_stored_error():
    options = COMMITTEE | {"units": 4, "rate": 0.7, "alphas": [3, 600], "n": 100}
    aligned = align(simulate(**options)).isel(alpha=-1)
    gram, overlaps = aligned.overlap_student.values, aligned.overlap_teacher.values
    scales = np.sqrt(1 + np.diagonal(gram, axis1=1, axis2=2))[..., None]
    student_term = np.arcsin(gram / scales / scales.mT).sum(axis=(1, 2))
    cross_term = np.arcsin(overlaps / scales / 2**0.5).sum(axis=(1, 2))
    errors = (student_term - 2 * cross_term) / np.pi + 1 / 3  # Saad and Solla (1995), eq. 7
    np.testing.assert_allclose(errors, aligned.eps_g, atol=1e-9)


@full
@pytest.mark.parametrize("teacher", ["erf", "he3"])
def test_aligned_overlaps_show_specialisation(psim, teacher):
    options = {"scenario": "committee", "teacher": teacher, "r0": "random", "n": 50, "students": 30}
    if teacher == "he3":
        options |= {"q0": 1, "normalize": True, "rate": 0.01}
    result = simulate(**options, alphas=[1, 5000], sweep={"units": [2, 3]})
    aligned = align(result)
    final_point = {"units": 2, "alpha": 5000}
    assert abs(result.overlap_teacher_mean.sel(final_point)[0, 0]) < 0.8
    # The median ignores the few students whose units all converge to the same teacher unit.
    median_overlaps = aligned.overlap_teacher.sel(final_point).median("student")
    np.testing.assert_allclose(median_overlaps[:2], np.eye(2), atol=0.05)
    assert aligned.eps_g.equals(result.eps_g)
    np.testing.assert_allclose(
        compute_residual_eigenvalues(result.sel(units=3)),
        compute_residual_eigenvalues(aligned.sel(units=3)),
        atol=1e-12,
    )
    save(result, "a.h5")
    psim("plot a.h5 -y overlap_teacher --align --where units=2 -o a.png")
    assert psim("export a.h5 --align -o -").stdout != psim("export a.h5 -o -").stdout
