"""Arrays that record what is done to them, so that a `fusable` function can become one kernel.

The function runs once on `Value`s, with a `Tracer` for its backend. Each block of threads will do one row of every
array. Arithmetic, slices and picks only build up expressions. Reductions, `put`, `top_k` and `concat` need a pass over
the row, and are handed to the `Program`.
"""

from collections.abc import Callable, Sequence
from functools import partial, partialmethod
from typing import Any

import numpy as np

from svm_xp.backends.cuda.program import Buffer, Expression, Program, Scope, Width, cast, literal

# Each function's form in `cupyx.jit`, after its operands are cast to one type.
TEMPLATES = {
    "add": "{} + {}",
    "subtract": "{} - {}",
    "multiply": "{} * {}",
    "divide": "{} / {}",
    "negative": "-{}",
    "less": "{} < {}",
    "less_equal": "{} <= {}",
    "greater": "{} > {}",
    "greater_equal": "{} >= {}",
    "equal": "{} == {}",
    "not_equal": "{} != {}",
    "logical_and": "{} and {}",
    "logical_or": "{} or {}",
    "logical_not": "not {}",
    **{name: f"cupy.{name}({{}})" for name in ("abs", "isfinite", "sqrt")},
    **{name: f"cupy.{name}({{}}, {{}})" for name in ("minimum", "maximum")},
}


class Value(Expression):
    """A two-dimensional array, or one number for each row: as a column, or `is_flat` as a vector."""

    __hash__ = object.__hash__
    __array_ufunc__ = None
    is_flat = False
    weak: type | None = None  # The type of a Python number, which takes the dtype of its partner.

    def apply(self, name: str, *others: Any, reflected: bool = False) -> "Value":
        return elementwise(name, *((*others, self) if reflected else (self, *others)))

    __add__, __radd__ = partialmethod(apply, "add"), partialmethod(apply, "add", reflected=True)
    __sub__, __rsub__ = partialmethod(apply, "subtract"), partialmethod(apply, "subtract", reflected=True)
    __mul__, __rmul__ = partialmethod(apply, "multiply"), partialmethod(apply, "multiply", reflected=True)
    __truediv__, __neg__ = partialmethod(apply, "divide"), partialmethod(apply, "negative")
    __lt__, __le__ = partialmethod(apply, "less"), partialmethod(apply, "less_equal")
    __gt__, __ge__ = partialmethod(apply, "greater"), partialmethod(apply, "greater_equal")
    __eq__, __ne__ = partialmethod(apply, "equal"), partialmethod(apply, "not_equal")
    __and__ = __rand__ = partialmethod(apply, "logical_and")
    __or__ = __ror__ = partialmethod(apply, "logical_or")
    __invert__ = partialmethod(apply, "logical_not")

    def __bool__(self) -> bool:
        raise TypeError("A fusable function cannot branch on a value. Use xp.where, or pass it by keyword.")

    def __getitem__(self, key: tuple[slice, Any]) -> "Value":
        """`[:, None]`, `[:, column]` or `[:, start::step]`."""
        columns = key[1]
        if not isinstance(columns, slice):
            index = str(columns or 0)
            return derived(self.dtype, None, [self], lambda scope, _: scope.read(self, index), columns is not None)
        start, step, whole = columns.start or 0, columns.step or 1, self.width
        assert whole is not None and columns.stop is None
        width = self.program.width(lambda arguments: len(range(start, whole.measure(arguments), step)))
        return derived(self.dtype, width, [self], lambda scope, t: scope.read(self, f"({start} + {step} * {t})"))

    def __setitem__(self, _: Any, values: Any) -> None:
        """`[...] = values`, on an argument."""
        assert self.buffer is not None
        self.program.write(self.buffer, None, None, as_value(self.program, values, self.dtype), self.width)


def derived(
    dtype: Any, width: Width | None, sources: Sequence[Any], code: Callable[[Scope, str], str], is_flat: bool = False
) -> Value:
    value = Value(sources[0].program, np.dtype(dtype), width, max(source.stage for source in sources), code)
    value.is_flat = is_flat
    return value


def stored(buffer: Buffer, is_flat: bool = False) -> Value:
    """What the buffer holds after the writes so far."""
    value = Value(buffer.program, buffer.dtype, buffer.width, buffer.stage, buffer.reader(None))
    value.buffer, value.is_flat = buffer, is_flat
    return value


def as_value(program: Program, number: Any, dtype: Any) -> Value:
    if isinstance(number, Value):
        return number
    return Value(program, np.dtype(dtype), None, 0, lambda *_: literal(number, dtype))


def common_width(values: Sequence[Value]) -> Width | None:
    widths = [value.width for value in values if value.width is not None]
    for width in widths[1:]:
        width.equate(widths[0])
    return widths[0] if widths else None


def elementwise(name: str, *operands: Any) -> Any:
    values = [operand for operand in operands if isinstance(operand, Value)]
    examples = [(o.weak(1) if o.weak else np.ones(1, o.dtype)) if isinstance(o, Value) else o for o in operands]
    result = getattr(np, name)(*examples)
    if not values:
        return result
    if name == "where":
        template, types = "{1} if {0} else {2}", [bool, result.dtype, result.dtype]
    else:
        template, types = TEMPLATES[name], [np.result_type(*examples, result)] * len(operands)

    def code(scope: Scope, t: str) -> str:
        pairs = zip(operands, types, strict=True)
        return template.format(
            *(cast(scope.read(o, t), d) if isinstance(o, Value) else literal(o, d) for o, d in pairs)
        )

    value = derived(result.dtype, common_width(values), values, code, all(v.is_flat or v.weak for v in values))
    value.weak = type(result.item()) if all(v.weak for v in values) else None
    return value


class Tracer:
    """It stands in for both the backend and its `xp`. Reductions and `concat` go along a row."""

    real = float64 = np.float64
    float32, int32, inf, finfo, eps = np.float32, np.int32, np.inf, np.finfo, float(np.finfo(float).eps)

    def __init__(self, program: Program) -> None:
        self.program, self.xp = program, self
        self._own_row = Value(program, np.dtype(np.int64), None, 0, lambda *_: "row")
        vars(self).update({name: partial(elementwise, name) for name in (*TEMPLATES, "where")})

    def run_fusable(self, function: Callable[..., Any], arguments: Any, options: Any) -> Any:
        return function(self, *arguments, **options)

    def astype(self, value: Value, dtype: Any, copy: bool = True) -> Value:
        return derived(dtype, value.width, [value], lambda scope, t: cast(scope.read(value, t), dtype), value.is_flat)

    def array(self, value: Value, dtype: Any = None) -> Value:
        return value if dtype is None else self.astype(value, dtype)

    def asarray(self, value: Value, copy: bool) -> Value:
        return value

    def zeros(self, _: Any) -> Value:
        return as_value(self.program, 0, self.real)

    def zeros_like(self, value: Value) -> Value:
        return derived(value.dtype, value.width, [value], lambda *_: literal(0, value.dtype), value.is_flat)

    # Reductions

    def _reduce(self, kind: str, value: Value, axis: int, keepdims: bool = False) -> Value:
        assert axis == 1
        name, dtype = self.program.reduce(kind, value), np.int64 if kind == "argmax" else value.dtype
        result = derived(dtype, None, [value], lambda *_: name, not keepdims)
        result.stage += 1
        return result

    sum, argmax = partialmethod(_reduce, "sum"), partialmethod(_reduce, "argmax")
    max, min = partialmethod(_reduce, "max"), partialmethod(_reduce, "min")

    def vecdot(self, first: Value, second: Value) -> Value:
        return self._reduce("sum", first * second, 1)

    def count_nonzero(self, value: Value, axis: int, keepdims: bool = False) -> Value:
        return self.astype(self._reduce("sum", self.astype(value != 0, np.int32), axis, keepdims), np.int64)

    def any(self, value: Value, axis: int, keepdims: bool = False) -> Value:
        return self.count_nonzero(value, axis, keepdims) > 0

    def all(self, value: Value, axis: int, keepdims: bool = False) -> Value:
        return self.count_nonzero(~value, axis, keepdims) == 0

    # Moving and indexing. Only an argument has rows other than the block's own.

    def each_row(self, _: Value) -> Value:
        return self._own_row

    def rows(self, matrix: Value, rows: Value) -> Value:
        assert matrix.buffer is not None
        return derived(matrix.dtype, matrix.width, [matrix, rows], matrix.buffer.reader(rows))

    take = rows

    def pick(self, matrix: Value, rows: Value, columns: Value) -> Value:
        row = matrix if rows is self._own_row else self.rows(matrix, rows)
        element = lambda scope, t: scope.read(row, scope.read(columns, t))  # noqa: E731
        return derived(row.dtype, columns.width, [row, columns], element, columns.is_flat)

    def put(self, matrix: Value, rows: Value, columns: Value | None, values: Any) -> Value:
        buffer, values = self.program.stored(matrix), as_value(self.program, values, matrix.dtype)
        self.program.write(
            buffer, rows, columns, values, common_width([matrix if columns is None else columns, values])
        )
        return stored(buffer)

    def with_rows(self, matrix: Value, rows: Value, values: Value) -> Value:
        return self.put(matrix, rows, None, values)

    def top_k(self, scores: Value, k: Value) -> Value:
        return stored(self.program.top_k(scores, self.program.counts[k]))

    def concat(self, values: Sequence[Value], axis: int) -> Value:
        assert axis == 1
        return stored(self.program.concat(values))
