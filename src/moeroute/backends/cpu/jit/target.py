"""What the processor that Numba compiles for can do. NUMBA_CPU_NAME and NUMBA_CPU_FEATURES override the host's."""

from llvmlite import binding as llvm

from moeroute.backends.cpu.jit.private import CPU_NAME, FEATURES, TRIPLE

_DOT_OF_BYTES = """
declare i32 @llvm.vector.reduce.add.v16i32(<16 x i32>)
define i32 @dot(<16 x i8> %bytes) {
  %words = sext <16 x i8> %bytes to <16 x i32>
  %squares = mul <16 x i32> %words, %words
  %sum = call i32 @llvm.vector.reduce.add.v16i32(<16 x i32> %squares)
  ret i32 %sum
}
"""


def _has_sdot() -> bool:
    """LLVM never lists `dotprod` among a host's features, but knows it from the processor's name."""
    machine = llvm.Target.from_triple(TRIPLE).create_target_machine(CPU_NAME, FEATURES)
    return "sdot" in machine.emit_assembly(llvm.parse_assembly(_DOT_OF_BYTES))


_enabled = {feature[1:] for feature in FEATURES.split(",") if feature.startswith("+")}

X86 = TRIPLE.startswith("x86_64")
ARM = TRIPLE.startswith(("aarch64", "arm64"))
AVX512 = {"avx512f", "avx512bw", "avx512vl"} <= _enabled
COMPRESS = AVX512
AVX2 = "avx2" in _enabled
BFLOAT16_DOT = AVX512 and "avx512bf16" in _enabled
VNNI = "avx512vnni" in _enabled if AVX512 else AVX2 and "avxvnni" in _enabled
SDOT = ARM and _has_sdot()
FLOAT16_CONVERSION = "f16c" in _enabled or ARM

NATIVE_LANES = 16 if AVX512 else 8 if AVX2 else 4
"""How many 32-bit values fill a register."""
REGISTERS = 16 if X86 and not AVX512 else 32
