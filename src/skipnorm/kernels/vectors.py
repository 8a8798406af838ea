"""A Numba type for a few vector registers. It reads float32 matrices with contiguous rows, and checks no index."""

import operator
from collections.abc import Callable
from typing import Any

import numba
import numpy as np
from llvmlite import binding, ir
from numba import types
from numba.core import cgutils
from numba.extending import lower_builtin, models, register_jitable, register_model, type_callable

Array = np.ndarray
Vector = Any  # LANES floats with + - * /, whose right side may also be a number

_CHOSEN = numba.config.CPU_FEATURES  # type: ignore[attr-defined]
FEATURES: str = binding.get_host_cpu_features().flatten() if _CHOSEN is None else _CHOSEN
LANES = 32 if "+avx512f" in FEATURES else 16  # two registers with AVX-512 or AVX2, four on ARM

jit = register_jitable(error_model="numpy")
leaf = register_jitable(error_model="numpy", _nrt=False)  # allocates nothing, and so counts no references
inline = register_jitable(error_model="numpy", forceinline=True)

_vector, _matrix, _index = type("VectorType", (types.Type,), {})("Vector"), types.float32[:, :], types.int64
_FLOATS, _INTEGERS = ir.VectorType(ir.FloatType(), LANES), ir.VectorType(cgutils.int32_t, LANES)
register_model(type(_vector))(lambda manager, kind: models.PrimitiveModel(manager, kind, _FLOATS))


def _instruction(signature: Any, write: Callable) -> Any:
    """A function for kernels, whose LLVM code is write(builder, *arguments)."""
    type_callable(write)(lambda _: lambda a=None, b=None, c=None, d=None, e=None: signature)
    lower_builtin(write, *signature.args)(lambda _, builder, __, values: write(builder, *values))
    return write


def _define_operator(operation: Callable, name: str) -> None:
    def typer(left: Any, right: Any) -> Any:
        return _vector(_vector, _vector if right == _vector else types.float32) if left == _vector else None

    def write(context: Any, builder: Any, signature: Any, values: Any) -> Any:
        right = values[1] if values[1].type == _FLOATS else _repeat(builder, values[1])
        return getattr(builder, name)(values[0], right, flags=["contract"])  # lets a·b + c be one instruction

    type_callable(operation)(lambda _: typer)
    lower_builtin(operation, type(_vector), types.Any)(write)


def _call(builder: Any, name: str, result: Any, *values: Any, **options: Any) -> Any:
    signature = ir.FunctionType(result, [value.type for value in values])
    return builder.call(cgutils.get_or_insert_function(builder.module, signature, f"llvm.{name}"), values, **options)


def _repeat(builder: Any, value: Any) -> Any:
    blank = ir.VectorType(value.type, LANES)(None)
    return builder.shuffle_vector(builder.insert_element(blank, value, cgutils.int32_t(0)), blank, _INTEGERS(None))


def _locate(builder: Any, matrix: Any, row: Any, column: Any, count: Any) -> tuple[Any, Any, Any]:
    """The address, alignment and mask of `count` floats."""
    data, stride = builder.extract_value(matrix, 4), builder.extract_value(matrix, (6, 0))  # fields of Numba's arrays
    start = builder.gep(cgutils.pointer_add(builder, data, builder.mul(row, stride)), [column])
    mask = builder.icmp_signed("<", _INTEGERS([*range(LANES)]), _repeat(builder, builder.trunc(count, cgutils.int32_t)))
    return builder.bitcast(start, _FLOATS.as_pointer()), cgutils.int32_t(4), mask


for _name, _code in {"add": "fadd", "iadd": "fadd", "sub": "fsub", "mul": "fmul", "truediv": "fdiv"}.items():
    _define_operator(getattr(operator, _name), _code)
_load = _instruction(
    _vector(_vector, _matrix, _index, _index, _index),
    lambda b, beyond, *place: _call(b, f"masked.load.v{LANES}f32.p0", _FLOATS, *_locate(b, *place), beyond),
)
_store = _instruction(
    types.void(_vector, _matrix, _index, _index, _index),
    lambda b, x, *place: _call(b, f"masked.store.v{LANES}f32.p0", ir.VoidType(), x, *_locate(b, *place)),
)
total = _instruction(  # a number plus all lanes
    types.float32(types.float32, _vector),
    lambda b, *terms: _call(b, f"vector.reduce.fadd.v{LANES}f32", ir.FloatType(), *terms, fastmath=["reassoc"]),
)
_as_exponent = _instruction(
    _vector(_vector), lambda b, x: b.bitcast(b.shl(b.bitcast(x, _INTEGERS), _INTEGERS([23] * LANES)), _FLOATS)
)
splat = _instruction(_vector(types.float32), _repeat)  # one number in every lane
maximum = _instruction(_vector(_vector, _vector), lambda b, x, y: b.select(b.fcmp_ordered(">", x, y), x, y))  # NaN: y
where_positive = _instruction(  # x, or 0 where y ≤ 0
    _vector(_vector, _vector), lambda b, y, x: b.select(b.fcmp_ordered("<=", y, _FLOATS(None)), _FLOATS(None), x)
)
registers = _instruction(types.CPointer(_vector)(), lambda b: cgutils.alloca_once(b, _FLOATS, size=8))
pointer = _instruction(types.CPointer(types.float32)(_index), lambda b, x: b.inttoptr(x, ir.FloatType().as_pointer()))
inverse_root = _instruction(
    _vector(_vector), lambda b, x: b.fdiv(_FLOATS(1.0), _call(b, f"sqrt.v{LANES}f32", _FLOATS, x))
)
increment = _instruction(  # add 1 to a word that threads share, and give what it held
    _index(types.CPointer(_index), _index), lambda b, p, i: b.atomic_rmw("add", b.gep(p, [i]), i.type(1), "monotonic")
)


@inline
def load(matrix: Array, row: int, column: int, whole: bool = False, beyond: float = 0) -> Vector:
    """matrix[row, column : column + LANES], filled up `beyond` the row's end, unless that is known to be far enough."""
    left = matrix.shape[1] - column
    if whole or left >= LANES:
        return _load(splat(0), matrix, row, column, LANES)
    return _load(splat(beyond), matrix, row, column, left)


@inline
def store(matrix: Array, row: int, column: int, x: Vector, whole: bool = False) -> None:
    left = matrix.shape[1] - column
    if whole or left >= LANES:
        _store(x, matrix, row, column, LANES)
    else:
        _store(x, matrix, row, column, left)


@inline
def exp2(x: Vector) -> Vector:
    """2ˣ for x ≤ 0, to a relative 3·10⁻⁷. It is exactly 0 from x = −127 down, and NaN stays NaN."""
    x = maximum(splat(-127), x)
    shifted = x + (2**23 + 127)  # rounds x to a whole number, and leaves that in the low bits as a biased exponent
    r = x - (shifted - (2**23 + 127))
    series = ((((r * 0.00132647 + 0.00967151) * r + 0.05550734) * r + 0.24022242) * r + 0.69314698) * r + 1
    return series * _as_exponent(shifted)
