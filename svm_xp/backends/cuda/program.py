"""The passes that a traced function makes over a row, written out as a Python function for `cupyx.jit`.

Work is sorted into stages, with a barrier after each. An expression's stage is the first in which all that it reads is
ready. The reductions and stores of one stage and one width share a loop, in which their expressions are evaluated once.
"""

import itertools
import linecache
from collections import defaultdict
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import Any, TypeAlias

import cupy
import numpy as np
from cupyx import jit

from svm_xp.backends.cuda import collectives
from svm_xp.backends.cuda.compiler import thread_index

# It finds a value for a launch among the call's arguments, which are followed by the buffers made so far.
Measure: TypeAlias = Callable[[list[Any]], Any]
COMBINE = {"sum": collectives.add, "max": collectives.larger, "min": collectives.smaller}
READS, WRITES = range(2)  # The halves of a stage. The second overwrites what the first may have read.


def literal(number: Any, dtype: Any) -> str:
    return cast(repr(np.dtype(dtype).type(number).item()), dtype)


def cast(code: str, dtype: Any) -> str:
    return f"np.{np.dtype(dtype).name}({code})"


class Width:
    """The length of a row. It is a parameter of the kernel, so that one kernel serves all sizes."""

    def __init__(self, name: str, measure: Measure) -> None:
        self.name, self.measure, self._same_as = name, measure, self

    @property
    def root(self) -> "Width":
        return self if self._same_as is self else self._same_as.root

    def equate(self, other: "Width") -> None:
        self.root._same_as = other.root


@dataclass(eq=False)
class Expression:
    program: "Program"
    dtype: np.dtype[Any]
    width: Width | None  # None for one number in a row.
    stage: int
    code: Callable[["Scope", str], str]  # Of the element at an index.
    buffer: "Buffer | None" = None  # If it is all that one holds.


class Buffer:
    """Device memory: the array at `place` among a launch's values."""

    def __init__(self, program: "Program", place: int, dtype: Any, width: Width | None, *, is_strided: bool) -> None:
        self.program, self.place, self.dtype, self.width = program, place, np.dtype(dtype), width
        self.pointer, self.is_strided = program.parameter(lambda values: values[place]), is_strided
        self.stage, self.overwritten_in = 0, list[int]()
        self.row_stride, self.stride = width.name if width else "1", "1"
        if is_strided:
            size = self.dtype.itemsize  # A single row stands for all.
            self.row_stride = program.parameter(lambda v: v[place].strides[0] // size if len(v[place]) > 1 else 0)
            self.stride = program.parameter(lambda values: values[place].strides[-1] // size) if width else "1"

    def element(self, row: str, index: str) -> str:
        return f"{self.pointer}[{row} * {self.row_stride} + {index} * {self.stride}]"

    def reader(self, rows: Expression | None) -> Callable[["Scope", str], str]:
        version = len(self.overwritten_in)

        def code(scope: Scope, index: str) -> str:
            if any(stage < scope.program.stage for stage in self.overwritten_in[version:]):
                raise ValueError("A fusable function reads an array that `put` has overwritten.")
            return self.element("row" if rows is None else scope.read(rows, "0"), index)

        return code


class Scope:
    """The lines of a loop's body, or of the function's."""

    def __init__(self, program: "Program") -> None:
        self.program, self.lines, self._names = program, list[str](), dict[tuple[int, str], str]()

    def read(self, expression: Expression, index: str) -> str:
        scope, index = (self, index) if expression.width else (self.program.top, "0")
        if (key := (id(expression), index)) not in scope._names:
            code, scope._names[key] = expression.code(scope, index), self.program.new_name()
            scope.lines.append(f"{scope._names[key]} = {code}")
        return scope._names[key]


class Program:
    def __init__(self, n_arguments: int) -> None:
        self.parameters: dict[str, Measure] = {}
        self.counts: dict[Any, Width] = {}  # The integer arguments.
        self.n_arguments, self.own_buffers = n_arguments, list[Buffer]()
        self.top, self.stage = Scope(self), 0
        self._numbers, self._helpers = itertools.count(), dict[str, Any]()
        # By stage and half. A task adds lines to its loop, and returns any that are to follow the loop.
        self._tasks: dict[tuple[int, int], list[tuple[Width | None, Callable[[Scope], Any]]]] = defaultdict(list)

    @property
    def loop_widths(self) -> list[Width]:
        return list({width.root: None for tasks in self._tasks.values() for width, _ in tasks if width})

    def new_name(self) -> str:
        return f"v{next(self._numbers)}"

    def parameter(self, measure: Measure) -> str:
        self.parameters[name := self.new_name()] = measure
        return name

    def width(self, measure: Measure) -> Width:
        return Width(self.parameter(measure), measure)

    def reduce(self, kind: str, values: Expression) -> str:
        """The name of the result."""
        name, index, dtype = self.new_name(), self.new_name(), values.dtype
        least, most = (-np.inf, np.inf) if dtype.kind == "f" else (np.iinfo(dtype).min + 1, np.iinfo(dtype).max)
        neutral = literal({"sum": 0, "min": most}.get(kind, least), dtype)
        combine = COMBINE.get(kind, collectives.larger)
        over_block = self._helper(collectives.over_block(combine, dtype))

        def task(scope: Scope) -> list[str]:
            self.top.lines += [f"{name} = {neutral}", f"{index} = np.int64(0)"]
            value = scope.read(values, "t")
            scope.lines += [f"{index} = t if {value} > {name} else {index}"] * (kind == "argmax")
            scope.lines.append(f"{name} = {self._helper(combine)}({name}, {value})")
            if kind != "argmax":
                return [f"{name} = {over_block}({name}, {neutral})"]
            first, none = self._helper(collectives.over_block(collectives.smaller, np.int64)), literal(2**62, np.int64)
            return [f"{index} = {first}({none} if {name} < {over_block}({name}, {neutral}) else {index}, {none})"]

        self._tasks[values.stage, READS].append((values.width, task))
        return index if kind == "argmax" else name

    def stored(self, values: Expression) -> Buffer:
        return values.buffer or self.concat([values])

    def concat(self, parts: Sequence[Expression]) -> Buffer:
        widths, total = [part.width for part in parts], parts[0].width
        if len(parts) > 1:
            total = self.width(lambda values: sum(width.measure(values) if width else 1 for width in widths))
        buffer, start = self._new_buffer(np.result_type(*(part.dtype for part in parts)), total), "0"
        for part in parts:
            self._store(buffer, None, f"({start} + t)", part, part.width, (part.stage, READS))
            start += f" + {part.width.name if part.width else 1}"
        return buffer

    def write(
        self, buffer: Buffer, rows: Expression | None, columns: Expression | None, values: Expression, width: Any
    ) -> None:
        """It comes after all that has been traced so far."""
        operands = [operand.stage for operand in (buffer, rows, columns, values) if operand is not None]
        stage = max([*operands, *(stage for stage, _ in self._tasks)])
        buffer.overwritten_in.append(stage)
        self._store(buffer, rows, "t" if columns is None else columns, values, width, (stage, WRITES))

    def top_k(self, values: Expression, k: Width) -> Buffer:
        scores = self.concat([values]) if values.buffer is None or values.buffer.is_strided else values.buffer
        out, n = self._new_buffer(np.int64, k), scores.row_stride
        operands = f"{scores.pointer} + row * {n}, {n}, {k.name}, {out.pointer} + row * {k.name}, {k.name}"
        call = f"{self._helper(collectives.largest_first(scores.dtype))}({operands})"
        self._tasks[scores.stage, READS].append((None, lambda _: [call]))
        out.stage = scores.stage + 1
        return out

    def function(self, name: str) -> Callable[..., None]:
        lines = self.top.lines
        for number, (stage, half) in enumerate(sorted(self._tasks)):
            self.stage = stage
            lines += ["jit.syncthreads()"] * (number > 0)
            loops, endings = defaultdict(lambda: Scope(self)), []  # type: dict[Any, Scope], list[str]
            for width, task in self._tasks[stage, half]:
                endings += task(loops[width.root.name if width else "np.int64(1)"]) or []
            for stop, loop in loops.items():
                lines += [f"for t in range(thread_index(), {stop}, jit.blockDim.x):"] * bool(loop.lines)
                lines += [f"    {line}" for line in loop.lines]
            lines += endings
        body = "".join(f"    {line}\n" for line in ["row = np.int64(jit.blockIdx.x)", *lines])
        source, file = f"def {name}({', '.join(self.parameters)}):\n{body}", f"<fused {name} {id(self)}>"
        linecache.cache[file] = len(source), None, source.splitlines(keepends=True), file  # For `inspect`.
        names = {"np": np, "cupy": cupy, "jit": jit, "inf": np.inf, "thread_index": thread_index, **self._helpers}
        exec(compile(source, file, "exec"), names)
        return names[name]

    def _helper(self, function: Any) -> str:
        self._helpers[name := f"helper_{id(function)}"] = function
        return name

    def _new_buffer(self, dtype: Any, width: Width | None) -> Buffer:
        self.own_buffers.append(Buffer(self, self.n_arguments + len(self.own_buffers), dtype, width, is_strided=False))
        return self.own_buffers[-1]

    def _store(
        self, buffer: Buffer, rows: Any, columns: Any, values: Expression, width: Any, when: tuple[int, int]
    ) -> None:
        def task(scope: Scope) -> None:
            row = "row" if rows is None else scope.read(rows, "0")
            index, value = columns if isinstance(columns, str) else scope.read(columns, "t"), scope.read(values, "t")
            scope.lines.append(f"{buffer.element(row, index)} = {cast(value, buffer.dtype)}")

        self._tasks[when].append((width, task))
        buffer.stage = max(buffer.stage, when[0] + 1)
