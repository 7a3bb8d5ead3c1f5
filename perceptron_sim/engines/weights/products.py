"""Dot products of students' vectors with all their stored inputs, as [student, vector, example].

`vectors` are [student, vector, padded component]. An input is a row of padded float32 components or
of packed bits. Training sets are [student, example, row], and the inputs of a data file, which all
students share, are [example, row].

The kernel processes the examples in tiles that fit in the L2 cache, against four vectors at a time.
Packed inputs in float32 precision have a faster kernel in bit_products.py.

BLAS would be slightly faster, but its rounding depends on the numbers of rows and threads. Here
each product is summed in one fixed order, so a student's results depend on no other student.
"""

from collections.abc import Callable
from typing import cast

import numpy as np
from numpy import float32, float64, uint32
from numpy.typing import NDArray

from ...arrays import Array, allocate_aligned_zeros, round_up_to_multiple
from ...jit.kernel import load_kernel
from ...jit.primitives import dot, dot_four_rows, get_address
from ...jit.records import Array1, Array3, Kernel, KernelArguments, KernelProgram
from ...model.model import Model
from . import inputs
from .vector_arithmetic import FloatVector

StoredInputs = NDArray[float32] | NDArray[uint32]
ProductFunction = Callable[[StoredInputs, Array], Array]  # of the examples and the vectors

# The size of the lookup tables of bit_products.py. A smaller tile follows them in `scratch`.
TABLE_FLOAT_COUNT = 4 * inputs.CHUNK_BITS
# The size of a tile of examples, which stays in the L2 cache for the products with all vectors.
_TILE_BYTES = 2**17
# The scale that is assigned to a zero vector, to avoid a division by zero.
_MIN_VECTOR_SCALE = 1e-300


class ProductArguments(KernelArguments):
    """The arguments of the product kernels for float32 vectors."""

    examples: Array3[float32]  # [student, example, row]; reinterpreted bits if `is_packed`
    vectors: Array3[float32]  # [student, vector, component]
    products: Array3[float64]  # the output, as [student, vector, example], initially 0
    scratch: Array1[float32]
    is_packed: int


class _Float64ProductArguments(ProductArguments):
    """The same arguments with float64 vectors, for which the kernel sums in float64."""

    vectors: Array3[float64]  # type: ignore[assignment]


def select_product_function(model: Model, is_packed: bool) -> ProductFunction:
    """Return the function that multiplies vectors with the stored inputs of `model`.

    It sums in float32, unless inputs are integers: a field can then be exactly 0, which float32
    rounding would hide. Packed inputs still use float32, since the bit pass's tie tolerance allows
    for that rounding.
    """
    has_ties = model.data.has_integer_inputs if model.data else model.parameters.inputs == "binary"
    return compute_float64_products if has_ties and not is_packed else compute_float32_products


def compute_float64_products(examples: StoredInputs, vectors: Array) -> Array:
    """Return the products [student, vector, example], summed in float64."""
    return _compute_products(_Float64ProductArguments, examples, np.ascontiguousarray(vectors))


def compute_float32_products(examples: StoredInputs, vectors: Array) -> Array:
    """Return the products [student, vector, example], summed in float32, which is much faster."""
    # Each vector is divided by its largest component, to bring it into the range of float32.
    scale = np.abs(vectors).max(axis=2, keepdims=True, initial=_MIN_VECTOR_SCALE)
    vectors32 = (vectors / scale).astype(float32)
    if examples.dtype == float32:
        return _compute_products(ProductArguments, examples, vectors32) * scale
    # The kernel for packed inputs expects the components in the order of the inputs' bits.
    reordered = inputs.reorder_by_word(vectors32.reshape(-1, vectors.shape[2]))
    reordered = np.ascontiguousarray(reordered.reshape(*vectors.shape[:2], -1))
    kernel = load_kernel("", _build_bit_program)
    return _run_kernel(kernel, ProductArguments, examples, reordered) * scale


def compile_kernels(model: Model, is_packed: bool) -> None:
    """Load the product kernels that the stored examples of `model` need, before the run starts."""
    uses_float64 = select_product_function(model, is_packed) is compute_float64_products
    # A generated training set is always labelled from float64 teacher fields.
    if uses_float64 or not model.data:
        load_kernel("", _build_program, _Float64ProductArguments)
    if uses_float64:
        return
    if is_packed:
        load_kernel("", _build_bit_program)
    else:
        load_kernel("", _build_program, ProductArguments)


def _compute_products(
    arguments_type: type[ProductArguments], examples: StoredInputs, vectors: FloatVector
) -> Array:
    """Return the products [student, vector, example], in the precision of `arguments_type`.

    `examples` has three dimensions if each student has its own, and two if all students share them.
    """
    kernel = load_kernel("", _build_program, arguments_type)
    if examples.ndim == 3:
        return _run_kernel(kernel, arguments_type, examples, vectors)
    # For shared examples, all vectors are passed as those of one student. Their number is padded to
    # a multiple of four, so that each is summed in the same order wherever it stands.
    student_count, vector_count, length = vectors.shape
    row_count = student_count * vector_count
    padded_shape = 1, round_up_to_multiple(row_count, 4), length
    rows = cast(FloatVector, allocate_aligned_zeros(padded_shape, vectors.dtype))
    rows[0, :row_count] = vectors.reshape(-1, length)
    products = _run_kernel(kernel, arguments_type, examples[None], rows)
    return products[0, :row_count].reshape(student_count, vector_count, len(examples))


def _run_kernel(
    kernel: Kernel,
    arguments_type: type[ProductArguments],
    examples: StoredInputs,
    vectors: FloatVector,
) -> Array:
    """Allocate the output and scratch of a product `kernel`, run it and return the products.

    `examples` is [student, example, row], and `vectors` is [student, vector, component].
    """
    args = arguments_type(
        examples=examples.view(float32),
        vectors=vectors,
        products=np.zeros((*vectors.shape[:2], examples.shape[1])),
        scratch=allocate_aligned_zeros((max(vectors.shape[2], 2 * TABLE_FLOAT_COUNT),), float32),
        is_packed=examples.dtype != float32,
    )
    kernel(args)
    return args.products


def _build_bit_program() -> KernelProgram:
    # Imported here because it imports this module.
    from .bit_products import compute_bit_products

    return KernelProgram(compute_bit_products, ProductArguments)


def _build_program(arguments_type: type[ProductArguments]) -> KernelProgram:
    return KernelProgram(_fill_products, arguments_type)


def _fill_products(args: ProductArguments) -> None:
    """Kernel entry: fill `args.products`, for one tile of examples and four vectors at a time."""
    student_count, vector_count, length = args.vectors.shape
    if vector_count == 0:
        return
    example_count = args.examples.shape[1]
    tile_size = max(1, _TILE_BYTES // (4 * length))
    for student in range(student_count):
        vectors, products = args.vectors[student], args.products[student]
        for tile_start in range(0, example_count, tile_size):
            for first_vector in range(0, vector_count, 4):
                for example in range(tile_start, min(tile_start + tile_size, example_count)):
                    xi = _load_input(args, student, example, length)
                    if first_vector + 4 <= vector_count:
                        values = dot_four_rows(xi, vectors[first_vector:])
                        for offset, value in enumerate(values):
                            products[first_vector + offset, example] = value
                    else:
                        for w in range(first_vector, vector_count):
                            products[w, example] = dot(xi, vectors[w])


def _load_input(
    args: ProductArguments, student: int, example: int, length: int
) -> inputs.Float32Array:
    """Return a stored input as `length` float32 components, unpacked into scratch if necessary."""
    xi = args.examples[student, example]
    if args.is_packed:
        inputs.unpack_bits(get_address(xi), args.scratch[:length], length, float32(1))
        xi = args.scratch[:length]
    return xi
