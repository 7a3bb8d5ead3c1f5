"""The errors of any single unit, by the theory's adaptive quadrature over both fields."""

import numpy as np
from numpy import float64

from ...jit.kernel import load_kernel
from ...jit.records import Array1, Array2, Kernel, KernelArguments, KernelProgram, RecordArray
from ...kernels.lanes import KernelShape
from ...model.model import Model
from ...model.step import StepGraph
from ...quadrature.clenshaw_curtis import NODE_COUNT
from ...quadrature.integration_method import (
    IntegrationMethod,
    UnitRecord,
    compose_unit_functions,
    create_unit_record,
    get_unit_shape,
    select_integration_method,
)
from ...quadrature.unit_averages import compute_averages, set_student
from ..estimator import Estimate, PerModelEstimator, StudentGroup

KERNEL_TITLE = "the error quadrature"
_STUDENTS_PER_CALL = 256


class Quadrature2DEstimator(PerModelEstimator):
    """Integrates the loss in place of the update, over the student's and the teacher's fields."""

    method = "two-dimensional quadrature"
    priority = 40
    tolerance = 1e-3

    def supports_model(self, model: Model) -> bool:
        return model.has_single_unit

    def estimate_errors(self, group: StudentGroup) -> Estimate:
        model, students, step = group.model, group.students, group.model.evaluation_step
        method = select_integration_method(model, integrates_loss=True)
        shape = get_unit_shape(model, step)
        kernel = load_kernel(KERNEL_TITLE, _build_program, step, shape, method)
        state_names = [variable.name for variable in model.step.states]
        state_indices = [state_names.index(variable.name) for variable in step.states]
        args = _Quadrature2DArguments(
            unit=create_unit_record(model, step, group.stage),
            axis_components=students.axis_components[:, 0].copy(),
            residual_factor=students.residual_factor[:, 0, 0].copy(),
            bias=students.bias[:, 0].copy(),
            state=students.state[:, state_indices, 0].copy(),
        )
        record = args.unit[0]
        record.spread_factor = group.spread_factor
        target_noise = record.sigma[0] if method.has_target_noise else 0.0

        def integrate_loss(sigma: float) -> Array1[float64]:
            record.sigma[:] = sigma
            args.errors = np.empty(len(args.bias))
            run_on_students(kernel, args, len(args.errors))
            return args.errors

        eps_g = integrate_loss(0.0)
        return Estimate(eps_g, integrate_loss(target_noise) if target_noise else eps_g)


ESTIMATOR = Quadrature2DEstimator()


class StudentRangeArguments(KernelArguments):
    """The arguments of a kernel that processes the students from index `start` up to `stop`."""

    start: int
    stop: int


def run_on_students(kernel: Kernel, args: StudentRangeArguments, student_count: int) -> None:
    """Run `kernel` on all students, in calls short enough that it can specialise between them."""
    for start in range(0, student_count, _STUDENTS_PER_CALL):
        args.start, args.stop = start, min(start + _STUDENTS_PER_CALL, student_count)
        kernel(args)


class _Quadrature2DArguments(StudentRangeArguments):
    unit: RecordArray[UnitRecord]
    axis_components: Array2[float64]  # [student, axis]
    residual_factor: Array1[float64]
    bias: Array1[float64]
    state: Array2[float64]  # [student, state variable], for those on which the output depends
    errors: Array1[float64]  # the output, [student]


def _build_program(step: StepGraph, shape: KernelShape, method: IntegrationMethod) -> KernelProgram:
    constants = {"shape": shape, "method": method, "step": compose_unit_functions(step, method)}
    return KernelProgram(_compute_student_errors, _Quadrature2DArguments, constants)


def _compute_student_errors(args: _Quadrature2DArguments) -> None:
    """Fill `args.errors` with each student's mean loss, which the record holds as `mean_update`."""
    record = args.unit[0]
    for student in range(args.start, args.stop):
        set_student(record, args.axis_components[student], args.residual_factor[student] ** 2)
        record.bias = args.bias[student]
        for j in range(record.shape.state_count):
            for i in range(NODE_COUNT):
                record.state[j, 0, i] = args.state[student, j]
        record.student_workspace.has_failed = record.teacher_workspace.has_failed = 0
        compute_averages(record)
        args.errors[student] = record.mean_update
