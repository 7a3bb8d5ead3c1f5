"""Link a kernel from its units, with LLVM alone.

A kernel has three components: the unit of its entry function, the definitions of its numeric
symbols, and its call sequences together with the units that they call. They can be compiled
separately and joined on loading, or be joined first, so that LLVM optimises across them.
"""

import struct
from collections.abc import Iterator
from functools import cached_property

import llvmlite.binding as llvm

from .composition import (
    ArgumentsParameter,
    Call,
    CallSequence,
    FloatSequence,
    Operand,
    RecordParameter,
)
from .records import KernelProgram
from .symbols import SymbolTable
from .units import CompilationUnit


class KernelLinker:
    """The components of `program`. The other arguments are attributes of its entry's unit."""

    def __init__(
        self, program: KernelProgram, title: str, low_precision: bool, is_gpu_thread: bool = False
    ) -> None:
        self.program = program
        self.symbols = SymbolTable(program)
        self.entry = CompilationUnit(
            program.entry,
            parameter_types=(program.arguments_class,),
            result_count=0,
            constants=self.symbols.declarations,
            low_precision=low_precision,
            is_gpu_thread=is_gpu_thread,
            title=title,
        )
        self._callees: dict[str, CompilationUnit] = {}  # by symbol
        # The LLVM assembly of the sequences. It names each callee by a hash of its code.
        self.sequence_assembly = "\n".join(
            line
            for symbol, sequence in self.symbols.sequences.items()
            for line in self._format_sequence(symbol, sequence)
        )

    @cached_property
    def number_assembly(self) -> str:
        """The LLVM assembly that defines all numeric symbols."""
        return "\n".join(
            f'@"{symbol}" = constant {_format_number(value)}'
            for symbol, value in self.symbols.numbers.items()
        )

    @property
    def cache_key(self) -> tuple[str, ...]:
        """A value that identifies the completely linked kernel."""
        return self.entry.symbol, self.number_assembly, self.sequence_assembly

    def link_sequences(self) -> llvm.ModuleRef:
        """Return a module that defines the call sequences, but not the numbers."""
        declarations = map(_format_declaration, self._callees.values())
        module = llvm.parse_assembly("\n".join([self.sequence_assembly, *declarations]))
        for unit in self._callees.values():
            module.link_in(llvm.parse_bitcode(unit.load_bitcode()))
        return module

    def link_kernel(self) -> llvm.ModuleRef:
        """Return a module with all three components."""
        module = llvm.parse_bitcode(self.entry.load_bitcode())
        module.link_in(self.link_sequences())
        module.link_in(llvm.parse_assembly(self.number_assembly))
        return module

    def _format_sequence(self, symbol: str, sequence: CallSequence[FloatSequence]) -> Iterator[str]:
        """Yield the lines of LLVM assembly that define `sequence` as the function `symbol`."""

        def get_type(operand: Operand) -> type:
            if isinstance(operand, str):
                return sequence.parameters.get(operand, float)
            return type(operand)

        def format_operand(operand: Operand) -> str:
            if isinstance(operand, str):
                return f'{_format_type(get_type(operand))} %"{operand}"'
            return _format_number(operand)

        parameters = ["ptr %.outputs", *map(format_operand, sequence.parameters)]
        yield f'define void @"{symbol}"({", ".join(parameters)}) {{'
        for index, call in enumerate(sequence.calls):
            unit = self._add_callee(call, tuple(map(get_type, call.arguments)))
            return_type = _format_return_type(unit)
            arguments = ", ".join(map(format_operand, call.arguments))
            assignment = f"%.call{index} = " if call.results else ""
            yield f'  {assignment}call {return_type} @"{unit.symbol}"({arguments})'
            for position, result in enumerate(call.results):
                yield f'  %"{result}" = extractvalue {return_type} %.call{index}, {position}'
        for index, output in enumerate(sequence.outputs):
            yield f"  %.output{index} = getelementptr double, ptr %.outputs, i64 {index}"
            yield f"  store {format_operand(output)}, ptr %.output{index}"
        yield "  ret void\n}"

    def _add_callee(self, call: Call, argument_types: tuple[type, ...]) -> CompilationUnit:
        """Register and return the unit that `call` needs for arguments of `argument_types`."""
        concrete_types: dict[type, type] = {
            RecordParameter: self.symbols.record_class,
            ArgumentsParameter: self.program.arguments_class,
        }
        reads_constants = not concrete_types.keys().isdisjoint(argument_types)
        unit = CompilationUnit(
            call.function,
            tuple(concrete_types.get(value_type, value_type) for value_type in argument_types),
            len(call.results),
            constants=self.symbols.declarations if reads_constants else {},
            low_precision=self.entry.low_precision,
            user_function=call.user_function,
        )
        return self._callees.setdefault(unit.symbol, unit)


def _format_type(value_type: type) -> str:
    return "double" if value_type is float else "i64" if value_type is int else "ptr"


def _format_return_type(unit: CompilationUnit) -> str:
    return f"[{unit.result_count} x double]" if unit.result_count else "void"


def _format_declaration(unit: CompilationUnit) -> str:
    parameters = ", ".join(map(_format_type, unit.parameter_types))
    return f'declare {_format_return_type(unit)} @"{unit.symbol}"({parameters})'


def _format_number(value: float) -> str:
    """Return an int or a float as a typed LLVM constant. A float is written as its exact bits."""
    if isinstance(value, float):
        return f"double 0x{struct.pack('>d', value).hex()}"
    return f"i64 {value}"
