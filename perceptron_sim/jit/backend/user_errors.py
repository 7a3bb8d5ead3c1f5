"""Messages for user-defined functions that numba cannot compile."""

import dis
import re
from types import FunctionType

from .. import references

# Limits on the characters that an error message quotes from numba.
_MAX_CAUSE_LENGTH = 200
_MAX_CAUSE_PREFIX_LENGTH = 100


def format_compile_error(error: Exception, function: FunctionType, default_location: str) -> str:
    """Condense numba's multi-line `error` to "file:line: numba cannot compile NAME: cause".

    The location is the innermost one in user-defined code, or else `default_location`.
    """
    text = re.sub(r"\x1b\[[0-9;]*m", "", str(error))  # Remove ANSI colour codes.
    user_code_objects = [
        unwrapped.__code__
        for _, value in references.collect_references(function)
        if (unwrapped := references.unwrap_function(value))
        and not references.is_internal(unwrapped)
    ]
    locations = [
        f"{code.co_filename}:{line}"
        for file, line in re.findall(r'(?:at |File ")([^"\n]+?)(?: \(|", line )(\d+)', text)
        for code in user_code_objects
        if code.co_filename.endswith(file.lstrip("./"))
    ]
    # numba reports no line for an undefined name, so it is located in the bytecode.
    if undefined_name := re.search(r"name '(\w+)' is not defined", text):
        locations = [
            f"{code.co_filename}:{instruction.positions.lineno}"
            for code in user_code_objects
            for instruction in dis.get_instructions(code)
            if instruction.argval == undefined_name[1] and instruction.positions
        ]
    lines = [line.strip() for line in text.splitlines()]
    cause = next((line for line in lines if line and not line.startswith("Failed in")), "")
    if "NRT required" in text or "Only accept returning of array" in text:
        cause = "it cannot make arrays, lists or strings"
    elif call_match := re.match(
        r"No implementation of function .*<(?:.*function|ufunc) '?(\w+)", cause
    ):
        cause = f"it cannot call {call_match[1]} with these arguments"
    elif cause.startswith(("Untyped global", "Unknown attribute")):
        hint = "it supports numbers, math and psim's normal_cdf, not SciPy"
        cause = f"{cause.split(': ')[0][:_MAX_CAUSE_PREFIX_LENGTH]}; {hint}"
    cause = cause[:_MAX_CAUSE_LENGTH].rstrip(":")
    location = locations[0] if locations else default_location
    return f"{location}: numba cannot compile {function.__name__}: {cause}"
