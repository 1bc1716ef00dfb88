"""Binding kernels by name, and what every launch promises."""

from concurrent.futures import ThreadPoolExecutor
from pathlib import Path
from types import SimpleNamespace

import pytest
import torch

import moeroute
from moeroute.runtime.metadata import Varying, contiguous
from support import assert_same_bits
from support.triton_calls import run_compiled

tl = pytest.importorskip("triton.language")

from moeroute.backends.triton import private  # noqa: E402
from moeroute.backends.triton.kernel import Kernel  # noqa: E402

pytestmark = pytest.mark.parametrize("backend", ["triton"], indirect=True)


@Kernel
def _fill(
    out: tl.tensor,
    shift: tl.tensor,
    count: tl.int32,
    step: tl.int64,
    value: tl.float32,
    BLOCK: tl.constexpr,
    OVERLAP: tl.constexpr,
) -> None:
    cell = tl.arange(0, BLOCK)
    tl.store(out + cell * step, value, cell < count)


GOOD = {"order": "count out", "multiples": {"step": 2}, "constants": {"BLOCK": 4}}
GOOD |= {"out": torch.float32, "shift": None, "step": 2, "value": 7.0}
MISSING = object()


def bind(device, **changes):
    given = {name: value for name, value in (GOOD | changes).items() if value is not MISSING}
    variant = _fill.variant(1, given.pop("multiples"), **given.pop("constants"))
    return variant.bind(device, given.pop("order"), **given)


def test_arguments_go_by_name(inputs):
    out = inputs.tensor([0.0] * 8)
    bind(out.device, out=contiguous(out.device, out.dtype))(1, 3, out)
    assert out.tolist() == [7, 0, 7, 0, 7, 0, 0, 0]


@pytest.mark.parametrize(
    ("changes", "message"),
    [
        ({"order": "cuont out"}, "no parameter cuont"),
        ({"extra": 1}, "no parameter extra"),
        ({"multiples": {"stride": 2}}, "no parameter stride"),
        ({"constants": {"BLOCK": 4, "OVERLAP": True}}, "no parameter OVERLAP"),
        ({"constants": {}}, "BLOCK must be given to variant"),
        ({"constants": {"BLOCK": 4, "step": 2}, "step": MISSING}, "step must be given to bind"),
        ({"BLOCK": 4}, "BLOCK must be given once"),
        ({"order": "count"}, "out must be given once"),
        ({"order": "count out out"}, "out must be given once"),
        ({"count": 3}, "count must be given once"),
        ({"value": MISSING}, "value must be given once"),
        ({"shift": MISSING}, "shift needs a Meta"),
        ({"out": 0}, "out is a tl.tensor"),
        ({"out": torch.zeros(1)}, "out is a tl.tensor"),
        ({"step": torch.int32}, "step is a tl.int64"),
        ({"step": torch.tensor(2)}, "step is a tl.int64"),
        ({"step": 2.0}, "step is a tl.int64"),
        ({"step": Varying()}, "step is a tl.int64"),
        ({"step": 3}, "a multiple of 2"),
        ({"order": "out", "count": 2**31}, "count is a tl.int32"),
        ({"value": None}, "value is a tl.float32"),
        ({"constants": {"BLOCK": torch.zeros(1)}}, "BLOCK is a tl.constexpr"),
    ],
)
def test_a_wrong_argument_raises_when_it_is_bound(device, changes, message):
    with pytest.raises(TypeError, match=f"^_fill: .*{message}"):
        bind(device, **changes)


@pytest.mark.parametrize("offset", [0, 3])
@pytest.mark.parametrize(
    ("shape", "dtype", "call"),
    [
        ((4, 8), torch.float32, lambda x, ids: moeroute.gate(x, 2)),
        ((4, 100), torch.float32, lambda x, ids: moeroute.gate(x, 70)),
        ((4, 2), torch.float32, lambda x, ids: moeroute.unpermute(x.new_ones(8, 3), moeroute.make_plan(ids, 2), x)),
        ((4, 8), torch.int8, lambda x, ids: moeroute.permute(x, moeroute.make_plan(ids, 2))),
        ((9000, 1), torch.int32, lambda x, ids: moeroute.moe_token_permute_with_ep(ids.new_ones(9000, 1), x, (0, 1))),
    ],
    ids=["gate", "wide gate", "unpermute", "permute as words", "radix sort"],
)
def test_freed_memory_is_refused(inputs, shape, dtype, call, offset):
    freed = inputs.integers(0, 2, offset + shape[0] * shape[1], dtype=dtype)[offset:].view(shape)
    freed.untyped_storage().resize_(0)
    with pytest.raises(moeroute.ArgumentError, match="freed"):
        call(freed, inputs.integers(0, 2, 4, 2))


def test_threads_get_their_own_results(inputs):
    def choose(logits):
        with moeroute.use_backend("triton"):
            return moeroute.gate(logits, 2)

    batches = [inputs.normal(count, 64) for count in range(3, 7)]
    with ThreadPoolExecutor(4) as pool:
        assert_same_bits(list(pool.map(choose, batches)), list(map(choose, batches)))


def test_a_loop_bound_needs_no_handle(interpreted):
    if not interpreted:
        pytest.skip("only the interpreter has handles")
    value = SimpleNamespace()
    assert private.loop_bound(value) is value


def test_the_compiled_launcher(backend):
    assert " passed" in run_compiled("-m", "pytest", "-q", Path(__file__).with_name("compiled_launch_cases.py"))
