"""Compile CPU kernels with Numba, once for each machine, and run them on torch's own threads.

Numba's threads would compete with torch's. Tensors go by address: once NumPy has seen one, FSDP cannot resize it.
"""

import ctypes
import hashlib
import struct
import sys
import time
from collections.abc import Callable
from functools import cache
from pathlib import Path
from typing import Any

import numba
import torch
from numba import types
from numba.extending import intrinsic
from torch import Tensor
from torch.autograd.function import once_differentiable

from skipnorm.kernels.vectors import FEATURES, increment, inline

# OpenMP's "run this on every thread", from the library that torch has loaded. Windows lacks it, and so the kernels.
_on_threads: Any = getattr(ctypes.CDLL(torch._C.__file__), "GOMP_parallel", None)
_PLAIN = (Tensor, torch.nn.Parameter) if _on_threads else ()
_CLAIMED, _FINISHED, _PARTS = range(3)  # the words that a launch's threads share; the arguments follow
_ELEMENTS = {torch.float32: types.float32, torch.int32: types.int32, torch.int64: types.int64}
_bodies: dict[str, tuple[Callable, tuple]] = {}
_workers: dict[Callable, tuple[Any, struct.Struct]] = {}
_compile_seconds: list[float] = []


def work_clock() -> float:
    """Seconds on a clock that stops while a kernel compiles, so that a machine's first run does not look slow."""
    return time.perf_counter() - sum(_compile_seconds)


def on_cpu(x: Any) -> bool:
    """Whether kernels can read x. A fake or sharded tensor has no address."""
    return type(x) in _PLAIN and x.is_cpu


def has_kernels(*tensors: Any) -> bool:
    """Whether the kernels take these. If not, or if torch is compiling, plain torch does the work."""
    return not torch.compiler.is_compiling() and all(on_cpu(x) and x.dtype is torch.float32 for x in tensors)


def parts_for(rows: int) -> int:
    """One part for each thread, unless it would be too small to be worth it."""
    return max(1, min(torch.get_num_threads(), rows // 128))


@inline
def share(rows: int, part: int, parts: int, step: int) -> range:
    """A part's share of range(0, rows, step)."""
    steps = -(-rows // step)
    return range(steps * part // parts * step, steps * (part + 1) // parts * step, step)


def launch(body: Callable, parts: int, *arguments: Any) -> None:
    """Call body(part, parts, *arguments) for every part. Parts write apart, so which thread runs one changes no bit.

    Tensors must be contiguous, and a body must always get the same kinds of arguments.
    """
    values = [0, 0, parts]
    for value in arguments:
        values += (value.data_ptr(), *value.shape) if type(value) in _PLAIN else (value,)
    if body not in _workers:
        started = time.perf_counter()
        _workers[body] = _compile(body, tuple((x.dtype, x.ndim) if on_cpu(x) else type(x) for x in arguments))
        _compile_seconds.append(time.perf_counter() - started)
    worker, packer = _workers[body]
    packer.pack_into(words := (ctypes.c_int64 * len(values))(), 0, *values)
    _on_threads(worker.ctypes, words, torch.get_num_threads() if parts > 1 else 1, 0)
    if words[_FINISHED] != parts:
        raise MemoryError(f"{body.__module__} could not allocate its working memory")


def differentiable(forward: Callable, backward: Callable) -> Callable[..., Tensor]:
    """Join two bodies into operation(parts, the shapes of the output and of what is kept, inputs, *options).

    forward(…, output, *kept, *inputs, *options) and backward(…, *d_inputs, d_output, *kept, *inputs, *options).
    """

    class Kernel(torch.autograd.Function):
        @staticmethod
        def forward(ctx: Any, parts: int, shapes: list, options: tuple, *inputs: Tensor) -> Tensor:
            output, *kept = map(inputs[0].new_empty, shapes)
            launch(forward, parts, output, *kept, *inputs, *options)
            ctx.save_for_backward(*kept, *inputs)
            ctx.parts, ctx.options, ctx.kept = parts, options, len(kept)
            return output

        @staticmethod
        @once_differentiable
        def backward(ctx: Any, d_output: Tensor) -> tuple[Tensor | None, ...]:
            saved = ctx.saved_tensors
            d_inputs = list(map(torch.empty_like, saved[ctx.kept :]))
            launch(backward, ctx.parts, *d_inputs, d_output.contiguous(), *saved, *ctx.options)
            return None, None, None, *d_inputs

    return lambda parts, shapes, inputs, *options: Kernel.apply(parts, shapes, options, *map(Tensor.contiguous, inputs))


def _compile(body: Callable, kinds: tuple) -> tuple[Any, struct.Struct]:
    # Numba's cache watches one file only. With all that matters in the name, an entry is never stale or contested.
    sources = [path.read_bytes() for path in sorted(Path(__file__).parent.glob("*.py"))]
    name = body.__name__ + hashlib.sha256(repr((sources, body.__module__, kinds, FEATURES)).encode()).hexdigest()[:16]
    _bodies[name] = body, kinds

    def worker(words: Any) -> None:
        part = increment(words, _CLAIMED)
        while part < words[_PARTS]:
            _run_part(name, words, part)  # type: ignore[call-arg]
            increment(words, _FINISHED)
            part = increment(words, _CLAIMED)

    worker.__qualname__, signature = name, types.void(types.CPointer(types.int64))
    codes = "".join("q" * (1 + kind[1]) if isinstance(kind, tuple) else "d" if kind is float else "q" for kind in kinds)
    try:
        return numba.cfunc(signature, cache=True, error_model="numpy")(worker), struct.Struct("qqq" + codes)
    except (RuntimeError, OSError):  # neither the package's folder nor the user's cache can be written
        return numba.cfunc(signature, error_model="numpy")(worker), struct.Struct("qqq" + codes)


@cache
def _announce() -> None:
    print("Compiling kernels for this CPU. Later runs reuse them.", file=sys.stderr)


@intrinsic(prefer_literal=True)
def _run_part(_: Any, name: Any, words: Any, part: Any) -> Any:
    """Call a body on the arguments in the words: each a number, or an array's address and shape."""
    body, kinds = _bodies[name.literal_value]

    def write(context: Any, builder: Any, _: Any, values: Any) -> Any:
        _announce()
        unread = (builder.load(builder.gep(values[1], [values[2].type(place)])) for place in range(_PARTS, 2**16))
        arguments = [values[2]]
        signature: list[Any] = [types.int64]
        for kind, word in zip((int, *kinds), unread, strict=False):
            if isinstance(kind, tuple):
                signature.append(types.Array(_ELEMENTS[kind[0]], kind[1], "A"))
                array = context.make_array(signature[-1])(context, builder)
                shape, strides = [next(unread) for _ in range(kind[1])], [word.type(kind[0].itemsize)]
                for size in shape[:0:-1]:
                    strides.insert(0, builder.mul(strides[0], size))
                data = builder.inttoptr(word, array.data.type)
                context.populate_array(
                    array, data=data, shape=shape, strides=strides, itemsize=strides[-1], meminfo=None
                )
                arguments.append(array._getvalue())
            else:
                signature.append(types.float64 if kind is float else types.int64)
                arguments.append(builder.bitcast(word, context.get_value_type(signature[-1])))
        return context.compile_internal(builder, body, types.void(*signature), arguments)

    return types.void(name, words, part), write
