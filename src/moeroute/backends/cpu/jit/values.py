"""Scalars and vectors whose operators emit LLVM instructions, for use inside `@traced` functions.

Python numbers and scalars widen to fit the vector that they meet. Nothing is reordered or fused unless asked, so a
result does not depend on the code around it.
"""

from collections.abc import Callable, Iterable, Sequence
from dataclasses import dataclass
from typing import Any

from llvmlite import ir

builders: list[ir.IRBuilder] = []
"""The last one takes the instructions. Numba's compiler lock keeps other threads out."""


@dataclass(frozen=True)
class Kind:
    """An element type. The 16-bit floats are held as their bits: see `floats`."""

    name: str
    type: ir.Type
    size: int


I8, I16, I32, I64 = (Kind(f"int{bits}", ir.IntType(bits), bits // 8) for bits in (8, 16, 32, 64))
F16, BF16 = Kind("float16", I16.type, 2), Kind("bfloat16", I16.type, 2)
F32, F64 = Kind("float32", ir.FloatType(), 4), Kind("float64", ir.DoubleType(), 8)
BOOL = Kind("bool", ir.IntType(1), 0)
_KIND_OF = {kind.type: kind for kind in (BOOL, I8, I16, I32, I64, F32, F64)}


def llvm_type(kind: Kind, lanes: int) -> ir.Type:
    return ir.VectorType(kind.type, lanes) if lanes else kind.type


def _binary(on_ints: str, on_floats: str = "", swap: bool = False) -> Callable[["Value", Any], "Value"]:
    def apply(self: "Value", other: Any) -> "Value":
        x, y = match(other, self) if swap else match(self, other)
        return Value(getattr(builders[-1], on_floats if x.is_float else on_ints)(x.ir, y.ir))

    return apply


def _comparison(symbol: str) -> Callable[["Value", Any], "Value"]:
    def apply(self: "Value", other: Any) -> "Value":
        x, y = match(self, other)
        builder = builders[-1]
        on_floats = builder.fcmp_unordered if symbol == "!=" else builder.fcmp_ordered
        return Value((on_floats if x.is_float else builder.icmp_signed)(symbol, x.ir, y.ir))

    return apply


class Value:
    """A vector, or with `lanes` 0 a scalar. Integers are signed."""

    def __init__(self, value: ir.Value) -> None:
        self.ir = value
        self.lanes: int = getattr(value.type, "count", 0)
        self.kind = _KIND_OF[value.type.element if self.lanes else value.type]
        self.is_float = self.kind in (F32, F64)

    __add__, __radd__ = _binary("add", "fadd"), _binary("add", "fadd", swap=True)
    __sub__, __rsub__ = _binary("sub", "fsub"), _binary("sub", "fsub", swap=True)
    __mul__, __rmul__ = _binary("mul", "fmul"), _binary("mul", "fmul", swap=True)
    __truediv__, __rtruediv__ = _binary("", "fdiv"), _binary("", "fdiv", swap=True)
    __and__, __or__, __xor__ = _binary("and_"), _binary("or_"), _binary("xor")
    __lshift__, __rshift__, unsigned_shift = _binary("shl"), _binary("ashr"), _binary("lshr")
    __lt__, __le__, __gt__, __ge__ = _comparison("<"), _comparison("<="), _comparison(">"), _comparison(">=")
    __eq__, __ne__ = _comparison("=="), _comparison("!=")  # type: ignore[assignment]

    def __neg__(self) -> "Value":
        return Value(builders[-1].fneg(self.ir)) if self.is_float else 0 - self

    def __invert__(self) -> "Value":
        return Value(builders[-1].not_(self.ir))

    def __abs__(self) -> "Value":
        return intrinsic("llvm.fabs", self)

    def __bool__(self) -> bool:
        raise TypeError("a traced value is not known yet: use `where` or `branch`")

    def __getitem__(self, lanes: int | slice) -> "Value":
        if isinstance(lanes, slice):
            return shuffle(self, self, range(self.lanes)[lanes])
        return Value(builders[-1].extract_element(self.ir, I32.type(lanes)))

    def to(self, kind: Kind) -> "Value":
        """The same numbers as another kind."""
        if kind is self.kind:
            return self
        if self.is_float:
            conversion = "fpext" if kind is F64 else "fptrunc" if kind is F32 else "fptosi"
        elif kind in (F32, F64):
            conversion = "sitofp"
        else:
            conversion = "zext" if self.kind is BOOL else "sext" if kind.size > self.kind.size else "trunc"
        return Value(getattr(builders[-1], conversion)(self.ir, llvm_type(kind, self.lanes)))

    def unsigned_to(self, kind: Kind) -> "Value":
        return Value(builders[-1].zext(self.ir, llvm_type(kind, self.lanes)))

    def view(self, kind: Kind) -> "Value":
        """The same bits as another kind."""
        return Value(builders[-1].bitcast(self.ir, llvm_type(kind, self.lanes * self.kind.size // kind.size)))


def full(kind: Kind, lanes: int, value: Any) -> Value:
    """`value`, a number or a scalar, in every lane."""
    if not isinstance(value, Value):
        element = ir.Constant(kind.type, float(value) if kind in (F32, F64) else int(value))
        return Value(ir.Constant(llvm_type(kind, lanes), [element] * lanes) if lanes else element)
    value = value.to(kind)
    if value.lanes == lanes:
        return value
    blank = ir.Constant(llvm_type(kind, lanes), ir.Undefined)
    first = Value(builders[-1].insert_element(blank, value.ir, I32.type(0)))
    return shuffle(first, first, [0] * lanes)


def insert_lanes(scalars: Sequence[Value]) -> Value:
    vector = ir.Constant(llvm_type(scalars[0].kind, len(scalars)), ir.Undefined)
    for lane, scalar in enumerate(scalars):
        vector = builders[-1].insert_element(vector, scalar.ir, I32.type(lane))
    return Value(vector)


def constants(kind: Kind, values: Iterable[int]) -> Value:
    elements = [kind.type(int(value)) for value in values]
    return Value(ir.Constant(llvm_type(kind, len(elements)), elements))


def match(*operands: Any) -> list[Value]:
    """The operands in one type: that of the first vector among them, or else of the first scalar."""
    values = [operand for operand in operands if isinstance(operand, Value)]
    model = max(values, key=lambda value: value.lanes) if values else full(I64, 0, 0)
    return [full(model.kind, model.lanes, operand) for operand in operands]


def call(name: str, result: ir.Type, *arguments: ir.Value) -> ir.Value:
    builder = builders[-1]
    signature = ir.FunctionType(result, [argument.type for argument in arguments])
    return builder.call(builder.module.globals.get(name) or ir.Function(builder.module, signature, name), arguments)


def type_suffix(kind: Kind, lanes: int) -> str:
    return (f"v{lanes}" if lanes else "") + kind.type.intrinsic_name


def intrinsic(name: str, *operands: Any) -> Value:
    """An LLVM function whose operands and result have one type."""
    values = match(*operands)
    first = values[0]
    return Value(call(f"{name}.{type_suffix(first.kind, first.lanes)}", first.ir.type, *(value.ir for value in values)))


def fma(x: Any, y: Any, addend: Any) -> Value:
    """x*y + addend, with one rounding where the processor can."""
    return intrinsic("llvm.fmuladd", x, y, addend)


def pair_dot(x: Value, y: Value, addend: Value) -> Value:
    """Each float32 lane of `addend` plus two bfloat16 products. Needs `target.BFLOAT16_DOT`."""
    return Value(call("llvm.x86.avx512bf16.dpbf16ps.512", addend.ir.type, addend.ir, x.view(I32).ir, y.view(I32).ir))


def where(condition: Value, then: Any, otherwise: Any) -> Value:
    x, y = match(then, otherwise)
    x, y = (full(value.kind, max(value.lanes, condition.lanes), value) for value in (x, y))
    return Value(builders[-1].select(condition.ir, x.ir, y.ir))


def maximum(x: Any, y: Any) -> Value:
    """Where either is NaN, this is `y`, as x86's instruction has it."""
    x, y = match(x, y)
    return where(x > y, x, y) if x.is_float else intrinsic("llvm.smax", x, y)


def minimum(x: Any, y: Any) -> Value:
    x, y = match(x, y)
    return where(x < y, x, y) if x.is_float else intrinsic("llvm.smin", x, y)


def shuffle(x: Value, y: Value, lanes: Iterable[int]) -> Value:
    """The given lanes of x followed by y."""
    return Value(builders[-1].shuffle_vector(x.ir, y.ir, constants(I32, lanes).ir))


def pairwise(combine: Callable[[Value, Value], Value], values: Sequence[Value]) -> Value:
    """Reduce as a balanced tree."""
    if len(values) == 1:
        return values[0]
    middle = len(values) // 2
    return combine(pairwise(combine, values[:middle]), pairwise(combine, values[middle:]))


def by_halves(combine: Callable[[Value, Value], Value], values: Sequence[Value]) -> Value:
    """Reduce a power of two of vectors in the order in which `across` reduces lanes."""
    while half := len(values) // 2:
        values = [combine(x, y) for x, y in zip(values[:half], values[half:], strict=True)]
    return values[0]


def concatenate(vectors: Sequence[Value]) -> Value:
    return pairwise(lambda x, y: shuffle(x, y, range(2 * x.lanes)), vectors)


def across(combine: Callable[[Value, Value], Value], vector: Value) -> Value:
    """Reduce a vector's lanes to a scalar, by halves."""
    while vector.lanes > 1:
        vector = combine(vector[: vector.lanes // 2], vector[vector.lanes // 2 :])
    return vector[0]


def lane_bits(mask: Value) -> Value:
    """An integer with one bit per lane."""
    builder = builders[-1]
    bits = builder.bitcast(mask.ir, ir.IntType(mask.lanes))
    return Value(bits if mask.lanes == 64 else builder.zext(bits, I64.type))


def lowest_bit(bits: Value) -> Value:
    """The position of the lowest bit that is set. One must be."""
    return Value(call("llvm.cttz.i64", I64.type, bits.ir, BOOL.type(1)))


def count_bits(bits: Value) -> Value:
    return intrinsic("llvm.ctpop", bits)


def without_lowest(bits: Value) -> Value:
    """This may wrap, which Numba assumes that its own integers never do."""
    return bits & (bits - 1)


def branch(condition: Any, then: Callable[[], Any], otherwise: Callable[[], Any] = lambda: None) -> Any:
    """Run one of two functions, which both return a value of one type, or None."""
    if not isinstance(condition, Value):
        return then() if condition else otherwise()
    builder, results = builders[-1], []
    with builder.if_else(condition.ir) as sides:
        for side, function in zip(sides, (then, otherwise), strict=True):
            with side:
                results.append((function(), builder.block))
    if results[0][0] is None:
        return None
    merged = builder.phi(results[0][0].ir.type)
    for value, block in results:
        merged.add_incoming(value.ir, block)
    return Value(merged)
