"""The functions with which a GPU thread copies its lane between a shared and a private record.

They are generated for each shape, with separate instructions for each element. Every index into the
private record is then a constant, which lets it live in registers. backend/thread_intrinsics.py
emits their calls.
"""

import math
from collections.abc import Iterator
from typing import cast

import numpy as np

from .records import LANE_DIMENSION, get_persistent_dtype, get_record_dtype

LOAD_LANE_SYMBOL = "psim.load_lane"
STORE_LANE_SYMBOL = "psim.store_lane"
# Replaces llvm.is.constant until loops are unrolled, since LLVM would fold it to false too early.
IS_CONSTANT_PLACEHOLDER = "psim.is.constant"
# A record with more elements cannot stay in registers, so it is copied by loops.
_MAX_UNROLLED_ELEMENTS = 1000

# The shared record, the lane, and two private records: the one that changes, and its original.
_PARAMETERS = "ptr %shared, i64 %lane, ptr %current, ptr %original"
_ELEMENT_TEMPLATE = """
define private void @"{symbol}.{field}"({parameters}, i64 %index) {{
  %row = getelementptr i8, ptr %shared, i64 {shared_offset}
  %shared_element = getelementptr [{lane_count} x {type}], ptr %row, i64 %index, i64 %lane
  %current_row = getelementptr i8, ptr %current, i64 {private_offset}
  %current_element = getelementptr {type}, ptr %current_row, i64 %index
  %original_row = getelementptr i8, ptr %original, i64 {private_offset}
  %original_element = getelementptr {type}, ptr %original_row, i64 %index
{body}
  ret void
}}
define private void @"{symbol}.{field}.all"({parameters}) {{
entry:
  br label %loop
loop:
  %index = phi i64 [0, %entry], [%next, %loop]
  call void @"{symbol}.{field}"({parameters}, i64 %index)
  %next = add i64 %index, 1
  %is_done = icmp eq i64 %next, {element_count}
  br i1 %is_done, label %exit, label %loop
exit:
  ret void
}}
"""
_BODY_TEMPLATES = {
    LOAD_LANE_SYMBOL: """
  %value = load {type}, ptr %shared_element
  store {type} %value, ptr %current_element
  store {type} %value, ptr %original_element
""",
    # An element is not stored if LLVM proves that it is unchanged, which frees its register.
    STORE_LANE_SYMBOL: """
  %value = load {type}, ptr %current_element
  %original_value = load {type}, ptr %original_element
  %bits = bitcast {type} %value to {integer_type}
  %original_bits = bitcast {type} %original_value to {integer_type}
  %changed_bits = xor {integer_type} %bits, %original_bits
  %is_constant = call i1 @{is_constant}.{integer_type}({integer_type} %changed_bits)
  %is_equal = icmp eq {integer_type} %changed_bits, 0
  %is_unchanged = and i1 %is_constant, %is_equal
  br i1 %is_unchanged, label %exit, label %store
store:
  store {type} %value, ptr %shared_element
  br label %exit
exit:
""",
}
_DECLARATIONS = [
    f"declare i1 @{IS_CONSTANT_PLACEHOLDER}.{name}({name}) readnone" for name in ("i32", "i64")
]


def format_lane_copies(record_class: type, memory_shape: object, thread_shape: object) -> str:
    """Return the LLVM assembly of both functions, for the persistent rows of `record_class`.

    `memory_shape` is the shape of the shared record, and `thread_shape` that of a private one.
    """
    shared_fields = get_record_dtype(record_class, memory_shape).fields
    assert shared_fields
    private_dtype = get_persistent_dtype(record_class, thread_shape)
    is_unrolled = private_dtype.itemsize // 8 <= _MAX_UNROLLED_ELEMENTS
    rows = [
        _describe_types(dtype.base)
        | {
            "field": name,
            "shared_offset": shared_fields[name][1],
            "private_offset": offset,
            "element_count": math.prod(dtype.shape),
            "lane_count": getattr(memory_shape, LANE_DIMENSION),
        }
        for name, (dtype, offset, *_) in (private_dtype.fields or {}).items()
        if dtype.itemsize
    ]
    functions = [_format_function(symbol, rows, is_unrolled) for symbol in _BODY_TEMPLATES]
    return "\n".join([*_DECLARATIONS, *(line for lines in functions for line in lines)])


def _describe_types(dtype: np.dtype[np.generic]) -> dict[str, object]:
    """Return the LLVM names of the scalar `dtype`, and of the integer type of the same size."""
    integer_type = f"i{8 * dtype.itemsize}"
    name = {"float64": "double", "float32": "float"}.get(dtype.name, integer_type)
    return {"type": name, "integer_type": integer_type}


def _format_function(
    symbol: str, rows: list[dict[str, object]], is_unrolled: bool
) -> Iterator[str]:
    """Yield the assembly of the function `symbol`, and of its helpers for each of `rows`."""
    calls = []
    for row in rows:
        body = _BODY_TEMPLATES[symbol].format(is_constant=IS_CONSTANT_PLACEHOLDER, **row)
        yield _ELEMENT_TEMPLATE.format(symbol=symbol, parameters=_PARAMETERS, body=body, **row)
        helper = f"{symbol}.{row['field']}"
        if is_unrolled:
            indices = range(cast(int, row["element_count"]))
            calls += [f'  call void @"{helper}"({_PARAMETERS}, i64 {k})' for k in indices]
        else:
            calls.append(f'  call void @"{helper}.all"({_PARAMETERS})')
    yield from (f'define void @"{symbol}"({_PARAMETERS}) {{', *calls, "  ret void", "}")
