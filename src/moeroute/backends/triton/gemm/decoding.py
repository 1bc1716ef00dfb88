"""From packed words to bfloat16, which holds every value of every format exactly.

Values are moved into place two at a time, with integer instructions that every GPU has. A small float whose
fields are put in bfloat16's places is too small by the difference of the biases, whether or not it is subnormal.
"""

import triton
import triton.language as tl

from moeroute.backends.triton.floats import in_pairs, widen
from moeroute.backends.triton.target import INTERPRETED

_BOTH = tl.constexpr(0x10001)  # Repeats a pattern in each half of a word.
_128 = tl.constexpr(0x4300)  # In bfloat16. From there to 256 its seven low bits count in ones.


@triton.jit
def for_arithmetic(values: tl.tensor) -> tl.tensor:
    return widen(values) if INTERPRETED else values  # The interpreter cannot compute in bfloat16.


@triton.jit
def _pair_up(low: tl.tensor, low_byte: tl.tensor, high: tl.tensor, high_byte: tl.tensor) -> tl.tensor:
    """A byte of each of two words, extended by its sign to half a word."""
    if INTERPRETED:
        pairs = (low >> 8 * low_byte & 0xFF) | (high >> 8 * high_byte & 0xFF) << 16
        pairs |= (pairs & (0x80 * _BOTH)) * 0x1FE
    else:
        operands = [low, high, 0xC480 + 0x11 * low_byte + 0x1100 * high_byte]
        pairs = tl.inline_asm_elementwise("prmt.b32 $0, $1, $2, $3;", "=r,r,r,r", operands, tl.uint32, True, 1)
    return pairs


@triton.jit
def _as_floats(pairs: tl.tensor) -> tl.tensor:
    if INTERPRETED:
        low, high = pairs.to(tl.uint16), (pairs >> 16).to(tl.uint16)
    else:  # Or the compiler would redo the work on each half apart.
        low, high = tl.inline_asm_elementwise(
            "mov.b32 {$0, $1}, $2;", "=h,=h,r", [pairs], (tl.uint16, tl.uint16), True, 1
        )
    return for_arithmetic(tl.join(low, high).to(tl.bfloat16, bitcast=True))


@triton.jit
def _plus_128(pairs: tl.tensor, MASK: tl.constexpr) -> tl.tensor:
    if INTERPRETED:
        pairs = pairs & MASK * _BOTH | _128 * _BOTH
    else:  # The compiler takes two instructions for that.
        operands = [pairs, tl.cast(MASK * _BOTH, tl.uint32), tl.cast(_128 * _BOTH, tl.uint32)]
        pairs = tl.inline_asm_elementwise("lop3.b32 $0, $1, $2, $3, 0xEA;", "=r,r,r,r", operands, tl.uint32, True, 1)
    return _as_floats(pairs)


@triton.jit
def _decode_pairs(pairs: tl.tensor, nibble: tl.tensor, W: tl.constexpr) -> tl.tensor:
    """`nibble` is where in its byte a 4-bit value starts."""
    if W.packing.name == "int8":  # The sign bit turns the second 128 into 256.
        values = _plus_128(pairs, 0x7F) - _plus_128(pairs, 0x80)
    elif W.packing.name == "fp8":
        values = _as_floats((pairs << 4) & (0x87F0 * _BOTH)) * 2.0**120
    elif W.packing.name == "int4":
        values = _plus_128(pairs >> nibble, 0xF) - (128.0 + 8)
    else:  # One product makes two copies, with the sign at bit 15 and the rest at bit 6.
        copies = (pairs & ((0xF * _BOTH) << nibble)) * (0x1040 >> nibble)
        values = _as_floats(copies & (0x81C0 * _BOTH)) * 2.0**126
    return values


@triton.jit
def decode(words: tl.tensor, W: tl.constexpr) -> tl.tensor:
    """A matrix of words, with each replaced by its values: side by side, or in the order of `shuffled`.

    Pairs are made along the axis that will be summed over, which is how tensor cores take them.
    """
    N: tl.constexpr = words.shape[0]
    WORDS: tl.constexpr = words.shape[1]
    PER_WORD: tl.constexpr = W.packing.per_word
    if W.transposes:
        even, odd = tl.split(in_pairs(tl.trans(words)))
        place = tl.arange(0, PER_WORD).to(tl.uint32)[None, None, :]
        pairs = _pair_up(even[:, :, None], place % 4, odd[:, :, None], place % 4)
        values = tl.permute(_decode_pairs(pairs, place // 4 * 4, W), (1, 3, 0, 2))
    else:
        place = 2 * tl.arange(0, PER_WORD // 2).to(tl.uint32)[None, None, :]
        pairs = _pair_up(words[:, :, None], place % 4, words[:, :, None], place % 4 + 1)
        values = _decode_pairs(pairs, place // 4 * 4, W)
        if W.shuffles:
            values = tl.permute(tl.reshape(values, (N, WORDS // 4, 4, 4, 2)), (0, 1, 3, 2, 4))
    return tl.reshape(values, (N, WORDS * PER_WORD))


@triton.jit
def shuffled(k: tl.tensor) -> tl.tensor:
    """Which 4-bit value is at each place, if four words take turns to give a pair.

    Tensor cores deal pairs to four threads in turn, so in this order each thread decodes whole words.
    """
    return k // 32 * 32 + k // 2 % 4 * 8 + k // 8 % 4 * 2 + k % 2


@triton.jit
def decode_exponents(exponents: tl.tensor) -> tl.tensor:
    """2 ** (exponents - 127), of which the least is subnormal."""
    return tl.maximum(exponents.to(tl.uint16) << 7, 1 << 6).to(tl.uint16).to(tl.bfloat16, bitcast=True)
