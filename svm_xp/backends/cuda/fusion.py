"""Run a `fusable` function as one kernel, which is traced and compiled once for each set of argument types."""

from collections.abc import Callable
from functools import cache
from typing import Any

import cupy
import numpy as np

from svm_xp.backends.cuda.compiler import MAX_THREADS, WARP, Kernel
from svm_xp.backends.cuda.program import Buffer, Program, Width
from svm_xp.backends.cuda.tracing import Tracer, Value, stored

MANY_ROWS = 256  # So many blocks fill a card, and small ones then wait less at their barriers.


def run(function: Callable[..., Any], arguments: Any, options: dict[str, Any], upload: Callable[[Any], Any]) -> Any:
    values: list[Any] = []
    signature = _describe(arguments, values, upload)
    return _fused(function, signature, len(values), tuple(options.items()))(values)


def _describe(argument: Any, values: list[Any], upload: Callable[[Any], Any]) -> Any:
    """What the kernel depends on. Its values are added to `values` on the way.

    As a recursive closure, this would hold their device memory until Python next collects cycles.
    """
    if argument is None:
        return None
    if isinstance(argument, tuple | list):
        return type(argument), *[_describe(part, values, upload) for part in argument]
    if isinstance(argument, int | float | np.generic):
        values.append(argument.item() if isinstance(argument, np.generic) else argument)
        return type(values[-1])
    array = upload(argument) if isinstance(argument, np.ndarray) else argument
    values.append(array.astype(np.float32) if array.dtype == np.float16 else array)
    return cupy.ndarray, values[-1].dtype, array.ndim == 1, array.ndim == 2 and array.shape[1] != 1


@cache
def _fused(function: Callable[..., Any], signature: Any, n_values: int, options: Any) -> Callable[[list[Any]], Any]:
    program, places = Program(n_values), iter(range(n_values))

    def stand_in(description: Any) -> Any:
        if description is None:
            return None
        if isinstance(description, type):
            return _number(program, next(places), description)
        kind, *parts = description
        return _array(program, next(places), *parts) if kind is cupy.ndarray else _rebuilt(kind, map(stand_in, parts))

    def collector(result: Any) -> Callable[[list[Any]], Any]:
        if result is None:
            return lambda _: None
        if isinstance(result, tuple | list):
            parts = [collector(part) for part in result]
            return lambda values: _rebuilt(type(result), [part(values) for part in parts])
        place = program.stored(result).place
        return lambda values: values[place].reshape(-1) if result.is_flat else values[place]

    with np.errstate(all="ignore"):
        collect = collector(function(Tracer(program), *stand_in(signature), **dict(options)))
    kernel = Kernel(program.function(function.__name__.strip("_")), MAX_THREADS)
    measures, loop_widths = list(program.parameters.values()), program.loop_widths

    def launch(values: list[Any]) -> Any:
        n_rows = len(values[0])
        for buffer in program.own_buffers:
            values.append(cupy.empty((n_rows, buffer.width.measure(values) if buffer.width else 1), buffer.dtype))
        widest = max([width.measure(values) for width in loop_widths], default=1)
        n_threads = min(-(-widest // (4 * WARP)) * WARP or WARP, MAX_THREADS if n_rows < MANY_ROWS else 256)
        kernel(n_rows, n_threads, *[measure(values) for measure in measures])
        return collect(values)

    return launch


def _rebuilt(kind: Any, parts: Any) -> Any:
    return getattr(kind, "_make", kind)(parts)


def _array(program: Program, place: int, dtype: Any, is_flat: bool, is_wide: bool) -> Value:
    width = program.width(lambda values: values[place].shape[1]) if is_wide else None
    return stored(Buffer(program, place, dtype, width, is_strided=True), is_flat)


def _number(program: Program, place: int, kind: type) -> Value:
    name = program.parameter(lambda values: values[place])
    number = Value(program, np.dtype(kind), None, 0, lambda *_: name)
    number.weak, program.counts[number] = kind, Width(name, program.parameters[name])
    return number
