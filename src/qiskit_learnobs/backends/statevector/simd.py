"""A numba type for SIMD vectors of eight float64 lanes.

LLVM lowers the type to the vector instructions of the host CPU. Explicit vectors keep the kernels
shorter and faster to compile than loops that rely on auto-vectorization.
"""

import operator
from collections.abc import Callable
from typing import Any

from llvmlite import ir
from numba import extending, njit, types
from numba.core import cgutils
from numba.extending import models, overload, register_model

from qiskit_learnobs.arrays import Array

NUM_LANES = 8

intrinsic: Any = extending.intrinsic  # its type hints count the typing context as an argument

_F64_VECTOR = ir.VectorType(ir.DoubleType(), NUM_LANES)
_I32_VECTOR = ir.VectorType(ir.IntType(32), NUM_LANES)
_I64_VECTOR = ir.VectorType(ir.IntType(64), NUM_LANES)
_SHUFFLE_MASKS = _I32_VECTOR([0, 8, 1, 9, 2, 10, 3, 11]), _I32_VECTOR([4, 12, 5, 13, 6, 14, 7, 15])


class SimdVector(types.Type):
    """One row of a C-contiguous float64 array of shape (rows, NUM_LANES), held in registers."""

    def __init__(self) -> None:
        super().__init__("SimdVector")


@register_model(SimdVector)
class _SimdVectorModel(models.PrimitiveModel):
    def __init__(self, manager: Any, numba_type: SimdVector) -> None:
        super().__init__(manager, numba_type, _F64_VECTOR)


def _emit_pointer(builder: Any, data: Any, offset: Any, element_type: Any) -> Any:
    """Emit a pointer to the vector that starts ``offset`` elements into ``data``."""
    start = builder.gep(builder.bitcast(data, element_type.as_pointer()), [offset])
    return builder.bitcast(start, _F64_VECTOR.as_pointer())


def _emit_row_pointer(context: Any, builder: Any, signature: Any, args: Any) -> Any:
    array = context.make_array(signature.args[0])(context, builder, args[0])
    return _emit_pointer(builder, array.data, args[1], _F64_VECTOR)


def _emit_popcount(builder: Any, value: Any, suffix: str) -> Any:
    function_type = ir.FunctionType(value.type, [value.type])
    ctpop = cgutils.get_or_insert_function(builder.module, function_type, f"llvm.ctpop.{suffix}")
    return builder.call(ctpop, [value])


@intrinsic
def load_vector(_: Any, array: Any, row: Any) -> Any:
    """Return ``array[row]`` as a vector."""

    def codegen(context: Any, builder: Any, signature: Any, args: Any) -> Any:
        return builder.load(_emit_row_pointer(context, builder, signature, args), align=8)

    return SimdVector()(array, types.intp), codegen


@intrinsic
def store_vector(_: Any, array: Any, row: Any, vector: Any) -> Any:
    """Set ``array[row] = vector``."""

    def codegen(context: Any, builder: Any, signature: Any, args: Any) -> None:
        builder.store(args[2], _emit_row_pointer(context, builder, signature, args), align=8)

    return types.none(array, types.intp, SimdVector()), codegen


@intrinsic
def make_vector(_: Any, scalar: Any) -> Any:
    """Broadcast ``scalar`` to every lane."""

    def codegen(context: Any, builder: Any, signature: Any, args: Any) -> Any:
        vector = builder.insert_element(_F64_VECTOR(None), args[0], ir.IntType(32)(0))
        return builder.shuffle_vector(vector, vector, _I32_VECTOR(None))

    return SimdVector()(types.float64), codegen


@intrinsic
def count_bits(_: Any, value: Any) -> Any:
    """Count the set bits of an integer, or of each lane of a vector."""

    def codegen(context: Any, builder: Any, signature: Any, args: Any) -> Any:
        if value != SimdVector():
            return _emit_popcount(builder, args[0], "i64")
        counts = _emit_popcount(builder, builder.bitcast(args[0], _I64_VECTOR), f"v{NUM_LANES}i64")
        return builder.sitofp(counts, _F64_VECTOR)

    return (value(value) if value == SimdVector() else types.int64(types.int64)), codegen


def _make_transpose(to_array: bool) -> Any:
    """Build the transpose between ``array[row:stop, column : column + NUM_LANES]`` and vectors."""

    def codegen(context: Any, builder: Any, signature: Any, args: Any) -> None:
        array, vectors = (
            context.make_array(signature.args[k])(context, builder, args[k]) for k in (0, 4)
        )
        _, row, stop, column, _ = args
        width, last_row = builder.extract_value(array.shape, 1), builder.sub(stop, stop.type(1))
        row_pointers, vector_pointers = [], []
        for lane in range(NUM_LANES):
            index = builder.add(row, row.type(lane))
            index = builder.select(builder.icmp_signed("<", index, last_row), index, last_row)
            index = builder.add(builder.mul(index, width), column)
            row_pointers.append(_emit_pointer(builder, array.data, index, ir.DoubleType()))
            index = builder.add(column, column.type(lane))
            vector_pointers.append(_emit_pointer(builder, vectors.data, index, _F64_VECTOR))
        sources = vector_pointers if to_array else row_pointers
        targets = row_pointers if to_array else vector_pointers
        values = [builder.load(source, align=8) for source in sources]
        for _ in range(NUM_LANES.bit_length() - 1):  # three perfect shuffles transpose 8×8 values
            pairs = zip(values, values[NUM_LANES // 2 :], strict=False)
            values = [builder.shuffle_vector(*p, mask) for p in pairs for mask in _SHUFFLE_MASKS]
        # Store in reverse, so that the padding lanes do not overwrite the last row.
        for value, target in reversed([*zip(values, targets, strict=True)]):
            builder.store(value, target, align=8)

    @intrinsic
    def transpose_block(_: Any, array: Any, row: Any, stop: Any, column: Any, vectors: Any) -> Any:
        return types.none(array, types.intp, types.intp, types.intp, vectors), codegen

    return transpose_block


_load_block, _store_block = _make_transpose(to_array=False), _make_transpose(to_array=True)


def subroutine(function: Callable[..., Any]) -> Any:
    """Compile a kernel's helper without reference counting; ``function`` must not allocate."""
    options: dict[str, Any] = {"_nrt": False, "no_cpython_wrapper": True}
    return njit(function, error_model="numpy", **options)


@subroutine
def load_rows(array: Array, row: int, stop: int, vectors: Array) -> None:
    """Set ``vectors[c, lane] = array[min(row + lane, stop - 1), c]``."""
    width = array.shape[1]
    for column in range(0, width, NUM_LANES if width >= NUM_LANES else 1):
        if width >= NUM_LANES:
            _load_block(array, row, stop, min(column, width - NUM_LANES), vectors)
        else:
            for lane in range(NUM_LANES):
                vectors[column, lane] = array[min(row + lane, stop - 1), column]


@subroutine
def store_rows(array: Array, row: int, stop: int, vectors: Array) -> None:
    """Set ``array[row + lane, c] = vectors[c, lane]`` for ``row + lane < stop``."""
    width = min(array.shape[1], len(vectors))
    for column in range(0, width, NUM_LANES if width >= NUM_LANES else 1):
        if width >= NUM_LANES:
            _store_block(array, row, stop, min(column, width - NUM_LANES), vectors)
        else:
            for lane in range(min(NUM_LANES, stop - row)):
                array[row + lane, column] = vectors[column, lane]


def _overload_operator(operation: Any, emit_instruction: Callable[..., Any]) -> None:
    @intrinsic
    def apply_operator(_: Any, a: Any, b: Any) -> Any:
        return a(a, b), lambda context, builder, signature, args: emit_instruction(builder, *args)

    @overload(operation)
    def select_overload(a, b):  # type: ignore[no-untyped-def]  # numba compares the two signatures
        return (lambda a, b: apply_operator(a, b)) if a == b == SimdVector() else None


def _emit_xor(builder: Any, a: Any, b: Any) -> Any:
    bits = builder.xor(builder.bitcast(a, _I64_VECTOR), builder.bitcast(b, _I64_VECTOR))
    return builder.bitcast(bits, _F64_VECTOR)


_overload_operator(operator.add, lambda builder, a, b: builder.fadd(a, b, flags=["contract"]))
_overload_operator(operator.sub, lambda builder, a, b: builder.fsub(a, b, flags=["contract"]))
_overload_operator(operator.mul, lambda builder, a, b: builder.fmul(a, b, flags=["contract"]))
_overload_operator(operator.truediv, lambda builder, a, b: builder.fdiv(a, b))
_overload_operator(operator.xor, _emit_xor)
