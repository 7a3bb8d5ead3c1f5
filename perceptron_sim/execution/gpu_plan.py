"""The execution plan for a GPU: the same runs in the same order as on a CPU, in larger blocks."""

import math

from .. import resources
from ..config.configuration import Configuration
from ..engines.gpu.engine import AnyGpuEngine, GpuEngine
from ..errors import BadInput
from ..jit import cuda_driver
from .plan import ExecutionPlan, RunFamily
from .result_schema import FLOAT_BYTES

_MIN_WORKERS = 2  # so that the GPU trains one block while the CPU computes the errors of another
_MAX_WORKERS = 8  # the number of a GPU's hardware queues
# GPU threads in all concurrent blocks: enough to fill the largest GPU several times.
_TARGET_CONCURRENT_THREADS = 2**18
_MIN_BLOCK_THREADS = 2**13  # a smaller block does not amortize its kernel launches
_MAX_HOST_BYTES = 4e9  # of all concurrent blocks, unless half of the free memory is less
# The remainder of the free GPU memory is for the driver, which stores code and pads each array.
_MAX_GPU_MEMORY_FRACTION = 0.8


class GpuExecutionPlan(ExecutionPlan):
    """A plan for the first visible GPU.

    Only `acquire_device` needs a GPU, so that psim submit can create a plan on a login node.
    """

    device = "gpu"

    def __init__(self, configuration: Configuration) -> None:
        if configuration.models[0].stores_examples:
            option = "--data" if configuration.models[0].data else "--training-set"
            raise BadInput(
                f"the GPU does not support the stored examples of {option}; use --device cpu"
            )
        super().__init__(configuration)
        self._max_host_bytes = min(_MAX_HOST_BYTES, resources.get_available_memory() / 2)
        self._max_gpu_bytes = math.inf

    def acquire_device(self) -> dict[str, str]:
        """Set the memory budget from the GPU's free memory, and return the GPU's name as metadata.

        Raises:
            BadInput: No GPU is usable, or a single student does not fit in its memory.
        """
        gpu, free_bytes = cuda_driver.find_gpu(), cuda_driver.get_free_bytes()
        # The driver reserves thread-local memory for as many threads as can be resident.
        thread_bytes = max(
            _get_gpu_engine(family).get_thread_bytes(family.model) for family in self.families
        )
        reserved_bytes = thread_bytes * gpu.max_resident_threads
        self._max_gpu_bytes = _MAX_GPU_MEMORY_FRACTION * free_bytes - reserved_bytes
        student_bytes = max(map(_estimate_student_gpu_bytes, self.families))
        if student_bytes > self._max_gpu_bytes:
            required_bytes = (student_bytes + reserved_bytes) / _MAX_GPU_MEMORY_FRACTION
            raise BadInput(
                f"one student needs {resources.format_bytes(required_bytes)} on the {gpu.name}, "
                f"and {resources.format_bytes(free_bytes)} is free; lower --n or the number of "
                "units, or use --device cpu"
            )
        return {"gpu": gpu.name}

    def count_workers(self, thread_count: int) -> int:
        """Return the number of concurrent blocks, such that memory holds a student for each."""
        preferred_count = min(max(thread_count, _MIN_WORKERS), _MAX_WORKERS)
        student_capacity = min(map(self._compute_student_capacity, self.families))
        return max(1, int(min(preferred_count, student_capacity)))

    def compute_block_shape(
        self, family: RunFamily, thread_count: int, offset: int = 0
    ) -> tuple[int, int]:
        """Return the run counts of the block at `offset` in `family`, and of its groups.

        The family is divided into equal blocks that fill the GPU, as far as memory allows.
        """
        engine, worker_count = _get_gpu_engine(family), self.count_workers(thread_count)
        threads_per_student = engine.get_thread_shape(family.model, True).thread_group_size
        concurrent_runs = min(_TARGET_CONCURRENT_THREADS / threads_per_student, len(family))
        min_size = _MIN_BLOCK_THREADS // threads_per_student
        max_size = max(1, int(self._compute_student_capacity(family) / worker_count))
        preferred_size = min(max(math.ceil(concurrent_runs / worker_count), min_size), max_size)
        block_count = math.ceil(len(family) / preferred_size)
        block_size = min(math.ceil(len(family) / block_count), len(family) - offset)
        return block_size, min(block_size, engine.get_kernel_shape(family.model, True).lane_count)

    def _compute_student_capacity(self, family: RunFamily) -> float:
        """Return how many students of `family` fit in both the host's and the GPU's memory."""
        host_capacity = self._max_host_bytes / self.estimate_run_bytes(family)
        return min(host_capacity, self._max_gpu_bytes / _estimate_student_gpu_bytes(family))


def _get_gpu_engine(family: RunFamily) -> type[AnyGpuEngine]:
    """Return the engine of `family`, with its type narrowed to that of a GPU engine."""
    assert issubclass(family.engine, GpuEngine)
    return family.engine


def _estimate_student_gpu_bytes(family: RunFamily) -> int:
    """Estimate the GPU memory of one student of `family`, including its recorded curves."""
    shape = family.engine.get_kernel_shape(family.model, True)
    # A record has the scale exponent, the components of each vector and the scalars of each unit.
    record_values = (
        1
        + shape.vector_count * (shape.axis_count + shape.vector_count)
        + shape.unit_count * shape.scalar_count
    )
    curve_bytes = FLOAT_BYTES * record_values * len(family.record_steps)
    return _get_gpu_engine(family).estimate_gpu_bytes(family.model) + curve_bytes
