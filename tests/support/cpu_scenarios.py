"""What test_cpu_backend.py runs in processes of their own: `python -m support.cpu_scenarios NAME...`."""

import ctypes
import mmap
import multiprocessing
import random
import signal
import sys
import threading
import time
import warnings
from concurrent.futures import ThreadPoolExecutor

import pytest
import torch

import moeroute
from moeroute.ops.dispatch import NO_OPTIONS
from moeroute.ops.linear import linear
from moeroute.ops.plan import sort_slots
from moeroute.verify import accuracy, formulas
from support import Inputs, assert_same_bits, guard_outputs, random_calls
from support.experts import assert_by_row, assert_experts_and_gradients, experts_problem
from support.quantized import checkpoint_codes


def route_and_check(seed=0):
    inputs = Inputs("cpu", seed)
    logits, tokens = inputs.normal(3000, 24), inputs.normal(3000, 40)
    weights, ids, plan = moeroute.route(logits, 2)
    rows = moeroute.permute(tokens, plan)
    assert accuracy.judge_gate((weights, ids), logits, 2).passed
    assert accuracy.judge_unpermute(moeroute.unpermute(rows, plan, weights), rows, plan.slot_to_row, weights).passed
    return seed


def plan():
    assert moeroute.make_plan(torch.tensor([[0], [3], [3]]), 5).offsets.tolist() == [1, 1, 1, 3, 3]
    print("compiled" if "numba" in sys.modules else "loaded")


def threads():
    barrier = threading.Barrier(8)

    def work(seed):
        barrier.wait()
        return [route_and_check(seed) for _ in range(6)]

    with ThreadPoolExecutor(8) as pool:
        assert list(pool.map(work, range(8))) == [[seed] * 6 for seed in range(8)]


def data_loader():
    route_and_check()  # The parent's pool is running when it forks.
    before = torch.get_num_threads()
    loader = torch.utils.data.DataLoader(
        range(6),
        batch_size=None,
        collate_fn=route_and_check,
        num_workers=2,
        multiprocessing_context="fork",
        timeout=120,
    )
    assert list(loader) == list(range(6)) and torch.get_num_threads() == before


def fork_during_compile():
    compiling = threading.Thread(target=plan)
    compiling.start()
    while "numba" not in sys.modules:
        time.sleep(0.001)
    child = multiprocessing.get_context("fork").Process(target=sort, daemon=True)
    child.start()
    child.join(120)
    compiling.join()
    assert child.exitcode == 0


def sort():
    assert sort_slots(NO_OPTIONS, torch.tensor([[1], [0]]))[0].tolist() == [1, 0]
    print("compiled" if "numba" in sys.modules else "loaded")


def interrupted():
    """Ctrl-C every few milliseconds, through the imports and the compilation."""
    interruptions, is_armed = 0, False

    def interrupt(*_):
        nonlocal is_armed
        if is_armed:
            is_armed = False
            raise KeyboardInterrupt

    signal.signal(signal.SIGALRM, interrupt)
    for delay in range(1, 40):
        try:
            is_armed = True
            signal.setitimer(signal.ITIMER_REAL, delay / 1000)
            plan()
            is_armed = False
        except KeyboardInterrupt:
            interruptions += 1
    plan()
    assert interruptions > 10


def without_numbas_object_files():
    from numba.core.codegen import CodeLibrary

    del CodeLibrary._get_compiled_object
    with warnings.catch_warnings(action="error", category=UserWarning):
        route_and_check()


def without_numbas_internals():
    import numba.core.typing.templates

    del numba.core.typing.templates.infer_global
    with pytest.warns(UserWarning, match="falling back on plain PyTorch.*infer_global"):
        route_and_check()


def at_exit():
    class Late:
        def __del__(self, sort=sort_slots, options=NO_OPTIONS, ids=torch.tensor([[1], [0]])):  # noqa: B008
            print(sort(options, ids)[0].tolist())

    plan()
    globals()["late"] = Late()


def flushed():
    rows, logits = torch.full((4000, 64), 1e-39), torch.tensor([0.0, -90]).repeat(40_000, 1)
    index = torch.arange(4000)

    def results():
        return moeroute.moe_token_unpermute_with_ep(rows, index, None, 2, (0, 4000)), moeroute.gate(logits, 2).weights

    expected = results()
    assert all(result.all() for result in expected)
    assert torch.set_flush_denormal(True)
    for count in 1, 2:
        torch.set_num_threads(count)
        assert_same_bits(results(), expected)
    assert not (rows[0] * 1).view(torch.int32).any()  # The caller's mode is put back.


def at_page_end(tensor):
    """A copy that ends where an unreadable page begins."""
    size = -(-tensor.nbytes // mmap.PAGESIZE) * mmap.PAGESIZE
    pages = torch.frombuffer(mmap.mmap(-1, size + mmap.PAGESIZE), dtype=torch.uint8)
    assert ctypes.CDLL(None).mprotect(ctypes.c_void_p(pages.data_ptr() + size), mmap.PAGESIZE, 0) == 0
    return pages[size - tensor.nbytes : size].view(tensor.dtype).view(tensor.shape).copy_(tensor)


GATES = [
    (torch.float16, "softmax", "plain", 8),
    (torch.float16, "softmax", "plain", 64),
    (torch.bfloat16, "sigmoid", "bias_and_groups", 8),
    (torch.float32, "softmax", "plain", 2),
]


def kernels():
    """Every kernel against float64, with guards after its outputs and its inputs at the end of a page."""

    class Draw(random_calls.Draw):
        def laid_out(self, tensor):
            return at_page_end(tensor) if tensor.numel() else tensor

    for seed in range(25):
        for call in random_calls.CALLS:
            with guard_outputs():
                call(Draw(random.Random(seed), "cpu", 300, GATES))
    floating_products()
    packed_products()
    routing_by_map()
    every_16_bit_value()


def routing_by_map():
    routing_map, probs = at_page_end(Inputs("cpu").flags(40, 77)), at_page_end(Inputs("cpu").normal(40, 77))
    with guard_outputs():
        weights, ids = moeroute.choice_from_map(routing_map, 3, probs)
        options = {"capacity": 9, "priority": at_page_end(weights)}
        assert accuracy.judge_plan(moeroute.make_plan(ids, 77, **options), ids, 77, **options).passed
    exact = formulas.choice_from_map(routing_map, 3, probs)
    assert_same_bits((weights, ids), (exact.weights.float(), exact.expert_ids))


def floating_products():
    inputs = Inputs("cpu")
    for count, hidden, width in (1, 37, 21), (20, 37, 21), (90, 139, 75):
        tensors = [at_page_end(x) for x in experts_problem(inputs, count, 2, 2, hidden, width, torch.bfloat16)]
        with guard_outputs():
            assert_experts_and_gradients(tensors, at_page_end(inputs.normal(count, hidden, dtype=torch.bfloat16)))


def packed_products():
    inputs = Inputs("cpu")
    for scheme in "int8 by row", "int4 by 128 with zeros", "fp8 by block", "mxfp4":
        weight, exact = checkpoint_codes(inputs, scheme, 1, 70, 328)
        rows, weight = inputs.integers(-127, 128, 11, 328).bfloat16(), weight.like(at_page_end(weight.packed[0]))
        rows[:, ::32] = 127  # So that no rounding changes them.
        whole = linear(at_page_end(rows), weight)
        assert_by_row(whole, rows.double() @ exact[0].T)
        for count in range(1, 7):
            assert_same_bits(linear(rows[:count], weight), whole[:count])


def sixteen_lanes():
    """AVX-512's vectors and masks, which LLVM can split for any processor. Plain arithmetic stands in for the rest."""
    from moeroute.backends.cpu.jit import target, values
    from moeroute.backends.cpu.jit.floats import split_pairs
    from moeroute.backends.cpu.jit.values import I32

    target.AVX512, target.VNNI, target.BFLOAT16_DOT, target.NATIVE_LANES, target.REGISTERS = True, True, True, 16, 32
    from moeroute.backends.cpu.jit import integers

    def vdpbf16ps(x, y, total):
        for pair in zip(split_pairs(x.view(I32)), split_pairs(y.view(I32)), strict=True):
            total = values.fma(*pair, total)
        return total

    def vpdpbusd(unsigned, signed, total):
        for shift in range(0, 32, 8):
            total += (unsigned.view(I32) << shift).unsigned_shift(24) * ((signed.view(I32) << shift) >> 24)
        return total

    def vpshufb(table, index, narrow=integers.look_up):
        return values.concatenate([narrow(table, index[:32]), narrow(table, index[32:])])

    values.pair_dot, integers.dot_fours, integers.look_up = vdpbf16ps, vpdpbusd, vpshufb


def products_compile():
    """For a processor that this one cannot stand in for."""
    from moeroute.backends.cpu.jit.compiler import compile_kernel

    variants = [
        ("float_block", "bfloat16", "float32", False),
        ("outer", "bfloat16", "bfloat16"),
        ("integer_block", 128, "int8", 0, "float32", False, False),
        ("integer_block", 32, "mxfp4", 32, "uint8", False, False),
        ("fp8_block", 128, "fp8", 128, "float32", True, False),
    ]
    for name, *variant in variants:
        compile_kernel(f"gemm.kernels.{name}", variant)


def every_16_bit_value():
    """Conversions are exact and round to nearest even, subnormals and overflow included."""
    for dtype in torch.float16, torch.bfloat16:
        rows = torch.arange(-(2**15), 2**15).short().view(dtype).view(1, -1)
        for weight in 1.0, 1.5, 0.001, 3.0:
            result = moeroute.moe_token_unpermute_with_ep(rows, torch.tensor([0]), torch.tensor([[weight]]), 1, (0, 1))
            expected = (rows.float() * weight).to(dtype)
            assert_same_bits(result.isnan(), expected.isnan())
            assert (result == expected)[~expected.isnan()].all()


if __name__ == "__main__":
    for name in sys.argv[1:]:
        globals()[name]()
