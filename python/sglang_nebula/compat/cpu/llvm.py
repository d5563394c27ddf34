"""A small language for vector kernels, which LLVM compiles in this process for this CPU.

A kernel is a Python function that runs once, to write the code. Its `for` over `Code.range` becomes a loop, while one
over Python's `range` is unrolled. Its arguments are 64-bit words, which it asks for by name.
"""

import functools
import struct
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager
from dataclasses import dataclass, replace
from typing import Any, NamedTuple

import llvmlite.binding as llvm

INDEX, FLOAT = "i64", "float"
_OPCODES = {"+": ("add", "fadd contract"), "-": ("sub", "fsub contract"), "*": ("mul", "fmul contract")}
_OPCODES |= {"/": ("sdiv", "fdiv"), "<": ("icmp slt", "fcmp olt"), "==": ("icmp eq", "fcmp oeq"), "<<": ("shl", "")}
_BYTES = {"half": 2, FLOAT: 4, "i32": 4, INDEX: 8, "ptr": 8}


def _type(element: str, lanes: int) -> str:
    return element if lanes == 1 else f"<{lanes} x {element}>"


@dataclass(frozen=True, eq=False)
class Value:
    """A number or a vector. A number that meets a vector is copied to each lane, and `/` on integers truncates."""

    code: "Code"
    name: str
    element: str
    lanes: int = 1

    def __str__(self) -> str:
        return f"{_type(self.element, self.lanes)} {self.name}"

    def __add__(self, other: "Operand") -> "Value":
        return self._combine("+", other)

    def __sub__(self, other: "Operand") -> "Value":
        return self._combine("-", other)

    def __mul__(self, other: "Operand") -> "Value":
        return self._combine("*", other)

    def __truediv__(self, other: "Operand") -> "Value":
        return self._combine("/", other)

    def __lshift__(self, other: "Operand") -> "Value":
        return self._combine("<<", other)

    def __lt__(self, other: "Operand") -> "Value":
        return replace(self._combine("<", other), element="i1")

    def equals(self, other: "Operand") -> "Value":
        return replace(self._combine("==", other), element="i1")

    def where(self, condition: "Value", otherwise: "Operand") -> "Value":
        return self._like(f"select {condition}, {self}, {self._alike(otherwise)}")

    def at_most(self, other: "Operand") -> "Value":
        return self.where(self < other, other)

    def at_least(self, other: "Operand") -> "Value":
        return self._alike(other).where(self < other, self)

    def sqrt(self) -> "Value":
        return self.code.call("llvm.sqrt.f32", self, returns=FLOAT)

    def cast(self, opcode: str, element: str) -> "Value":
        return self.code.emit(f"{opcode} {self} to {_type(element, self.lanes)}", element, self.lanes)

    def shuffle(self, other: "Value", lanes: Sequence[int]) -> "Value":
        """Picks from our lanes, followed by the other's."""
        picks = f"<{len(lanes)} x i32> <{', '.join(f'i32 {lane}' for lane in lanes)}>"
        return self.code.emit(f"shufflevector {self}, {other}, {picks}", self.element, len(lanes))

    def lane(self, index: int) -> "Value":
        return self.code.emit(f"extractelement {self}, i32 {index}", self.element)

    def spread(self, lanes: int) -> "Value":
        if self.lanes >= lanes:
            return self
        first = self.code.emit(f"insertelement <{lanes} x {self.element}> poison, {self}, i32 0", self.element, lanes)
        return first.shuffle(first, [0] * lanes)

    def _combine(self, operator: str, other: "Operand") -> "Value":
        right = self._alike(other)
        left = self.spread(right.lanes)
        return left._like(f"{_OPCODES[operator][self.element == FLOAT]} {left}, {right.name}")

    def _alike(self, other: "Operand") -> "Value":
        return (other if isinstance(other, Value) else self.code.constant(other, self.element)).spread(self.lanes)

    def _like(self, instruction: str) -> "Value":
        return self.code.emit(instruction, self.element, self.lanes)


Operand = Value | float


@dataclass(frozen=True, eq=False)
class Pointer:
    """Indices count elements, and `[]` reaches `lanes` of them. Halves are read as floats, and integers as indices."""

    address: Value
    element: str
    lanes: int = 1

    def __add__(self, index: Operand) -> "Pointer":
        code = self.address.code
        moved = code.emit(f"getelementptr {self.element}, {self.address}, {code.index(index)}", "ptr")
        return replace(self, address=moved)

    def __getitem__(self, index: Operand) -> Value:
        instruction = f"load {_type(self.element, self.lanes)}, {(self + index).address}, align {_BYTES[self.element]}"
        value = self.address.code.emit(instruction, self.element, self.lanes)
        widening = {"half": ("fpext", FLOAT), "i32": ("sext", INDEX)}.get(self.element)
        return value.cast(*widening) if widening else value

    def __setitem__(self, index: Operand, value: Value) -> None:
        target = (self + index).address
        self.address.code.write(f"store {value.spread(self.lanes)}, {target}, align {_BYTES[self.element]}")

    def vectors(self, lanes: int) -> "Pointer":
        return replace(self, lanes=lanes)

    def prefetch(self) -> None:
        """Never faults, wherever it points."""
        code = self.address.code
        code.call("llvm.prefetch.p0", self.address, *(code.constant(each, "i32") for each in (0, 3, 1)))


class Code:
    """One function being written: `void (ptr arguments, i64 tokens, i64 thread, i64 threads)`."""

    def __init__(self) -> None:
        self.arguments = Pointer(Value(self, "%arguments", "ptr"), INDEX)
        self.tokens, self.thread, self.threads = (Value(self, each, INDEX) for each in ("%n", "%thread", "%threads"))
        self.parameters: list[str] = []
        self._stack: list[str] = []
        self._lines: list[str] = []
        self._declarations: set[str] = set()

    def integer(self, name: str) -> Value:
        self.parameters.append(name)
        return self.arguments[len(self.parameters) - 1]

    def real(self, name: str) -> Value:
        return self.integer(name).cast("bitcast", "double").cast("fptrunc", FLOAT)

    def pointer(self, name: str, element: str = FLOAT, lanes: int = 1) -> Pointer:
        return Pointer(self.integer(name).cast("inttoptr", "ptr"), element, lanes)

    def constant(self, number: float, element: str = FLOAT) -> Value:
        if element != FLOAT:
            return Value(self, str(number), element)
        (rounded,) = struct.unpack("f", struct.pack("f", number))
        return Value(self, f"0x{struct.pack('>d', rounded).hex()}", FLOAT)

    def index(self, number: Operand) -> Value:
        return number if isinstance(number, Value) else self.constant(number, INDEX)

    def scratch(self, count: int, element: str = FLOAT, lanes: int = 1) -> Pointer:
        """`count` vectors of this thread's own. They stay in registers if every index into them is a constant."""
        name = f"%scratch{len(self._stack)}"
        self._stack.append(f"{name} = alloca [{count * lanes} x {element}], align 64")
        return Pointer(Value(self, name, "ptr"), element, lanes)

    def variable(self, first: Value) -> Pointer:
        cell = self.scratch(1, first.element, first.lanes)
        cell[0] = first
        return cell

    def range(self, start: Operand, stop: Operand, step: Operand = 1) -> Iterator[Value]:
        counter, test = self.variable(self.index(start)), f"loop{len(self._lines)}"
        self.write(f"br label %{test}\n{test}:")
        current = counter[0]
        with self.when(current < stop, then=test):
            yield current
            counter[0] = current + step

    def share(self, count: Value) -> Iterator[Value]:
        """This thread's stretch of `range(count)`."""
        return self.range(count * self.thread / self.threads, count * (self.thread + 1) / self.threads)

    @contextmanager
    def when(self, condition: Value, then: str | None = None) -> Iterator[None]:
        inside, after = f"inside{len(self._lines)}", f"after{len(self._lines)}"
        self.write(f"br {condition}, label %{inside}, label %{after}\n{inside}:")
        yield
        self.write(f"br label %{then or after}\n{after}:")

    def call(self, function: str | Value, *arguments: Value, returns: str = "void") -> Value:
        """Of an intrinsic by its name, or of the function at an address."""
        if isinstance(function, str):
            self._declarations.add(f"declare {returns} @{function}({', '.join(each.element for each in arguments)})")
        callee = f"@{function}" if isinstance(function, str) else function.cast("inttoptr", "ptr").name
        return self.emit(f"call {returns} {callee}({', '.join(map(str, arguments))})", returns)

    def emit(self, instruction: str, element: str, lanes: int = 1) -> Value:
        name = f"%v{len(self._lines)}"
        self.write(instruction if element == "void" else f"{name} = {instruction}")
        return Value(self, name, element, lanes)

    def write(self, line: str) -> None:
        self._lines.append(line)

    def __str__(self) -> str:
        head = (
            f"define void @kernel({self.arguments.address}, {self.tokens}, {self.thread}, {self.threads}) nounwind {{"
        )
        return "\n".join((*self._declarations, head, *self._stack, *self._lines, "ret void", "}"))


class Compiled(NamedTuple):
    address: int
    parameters: list[str]
    engine: Any  # owns the machine code


@functools.cache
def cpu_features() -> frozenset[str]:
    return frozenset(name for name, is_present in llvm.get_host_cpu_features().items() if is_present)


@functools.cache
def compiled(kernel: Callable[..., None], *constants: Any) -> Compiled:
    code = Code()
    kernel(code, *constants)
    llvm.initialize_native_target()
    llvm.initialize_native_asmprinter()
    machine = llvm.Target.from_default_triple().create_target_machine(
        cpu=llvm.get_host_cpu_name(), features=llvm.get_host_cpu_features().flatten(), jit=True
    )
    module = llvm.parse_assembly(str(code))
    module.triple, module.data_layout = machine.triple, str(machine.target_data)
    module.verify()
    # The kernels are already vectorised and unrolled, and LLVM's whole pipeline takes several times as long.
    passes = llvm.create_new_module_pass_manager()
    passes.add_sroa_pass()
    passes.add_instruction_combine_pass()
    passes.add_loop_rotate_pass()
    passes.add_simplify_cfg_pass()
    passes.run(module, llvm.create_pass_builder(machine, llvm.create_pipeline_tuning_options()))
    engine = llvm.create_mcjit_compiler(module, machine)
    engine.finalize_object()
    return Compiled(engine.get_function_address("kernel"), code.parameters, engine)
