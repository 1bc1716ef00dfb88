"""Large CPU outputs reuse memory, and must still be ordinary tensors that show nothing of an earlier one."""

import copy
import io
import multiprocessing
import random
import sys
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import pytest
import torch

import moeroute
from moeroute.runtime import pool

pytestmark = [
    pytest.mark.skipif(sys.platform != "linux", reason="only Linux has the pool"),
    pytest.mark.usefixtures("one_thread"),
]
HIDDEN = 1024


@pytest.fixture(autouse=True)
def nothing_idle():
    pool._idle.clear()


def rows_of(value, count=700):
    """Some megabytes, all of one value."""
    plan = moeroute.make_plan(torch.zeros(count, 2, dtype=torch.int32), 1)
    return moeroute.permute(torch.full((1, HIDDEN), float(value)).expand(count, HIDDEN), plan)


def idle_bytes():
    return sum(mapping.touched for mapping in pool._idle.values())


def test_memory_is_reused_once_the_last_view_has_gone():
    rows = rows_of(1)
    address, view, array = rows.data_ptr(), rows[5:], rows.numpy()
    del rows
    assert rows_of(2).data_ptr() != address and (view == 1).all()
    del view
    assert rows_of(3).data_ptr() != address and (array == 1).all()
    del array
    assert rows_of(4, 650).data_ptr() == address


def test_an_output_is_an_ordinary_tensor():
    rows_of(7, 1000)
    rows = rows_of(1)
    assert rows._base is None and rows.is_contiguous() and rows.untyped_storage().nbytes() == rows.nbytes
    torch.save(rows, file := io.BytesIO())
    assert file.tell() < rows.nbytes + 4096 and torch.equal(torch.load(io.BytesIO(file.getvalue())), rows)
    twin, shared = copy.deepcopy(rows), rows.share_memory_()
    del rows
    rows_of(2), rows_of(3)
    assert (twin == 1).all() and (shared == 1).all()
    with torch.inference_mode():
        assert rows_of(1).is_inference()


def test_an_output_that_learns_can_be_changed_in_place():
    tokens = torch.ones(700, HIDDEN, requires_grad=True)
    rows = moeroute.permute(tokens, moeroute.make_plan(torch.zeros(700, 2, dtype=torch.int32), 1))
    rows.mul_(3).sum().backward()
    assert (tokens.grad == 6).all()


@pytest.mark.parametrize("used", [0, 3, 600, 1399])
def test_unwritten_rows_show_nothing_of_an_earlier_output(used):
    rows_of(7, 1000)
    plan = moeroute.make_plan((torch.arange(1400).view(700, 2) >= used).int(), 2, local_experts=range(1))
    rows = moeroute.permute(torch.ones(700, HIDDEN), plan, zero_tail=False)
    assert (rows[:used] == 1).all() and not rows[used:].any()


def test_nor_do_the_rows_that_a_forged_plan_leaves_out_nor_an_executor_that_has_not_run():
    rows_of(7), rows_of(7)
    plan = moeroute.make_plan(torch.zeros(700, 2, dtype=torch.int32), 1)
    forged = plan._replace(slot_to_row=plan.slot_to_row // 2)
    assert moeroute.permute(torch.ones(700, HIDDEN), forged).max() == 1
    rows = rows_of(7).requires_grad_()
    rows_of(7)
    moeroute.unpermute(rows, forged).sum().backward()
    assert rows.grad.max() == 1
    assert not moeroute.prepare_unpermute_with_ep(rows_of(7), plan.row_to_slot, None, 1, (0, 1400)).out.any()


def test_idle_memory_is_bounded_and_the_system_may_take_it(monkeypatch):
    def lazily_freed():
        fields = dict(line.split(":") for line in Path("/proc/self/smaps_rollup").read_text().splitlines()[1:])
        return int(fields["LazyFree"].split()[0]) * 1024

    monkeypatch.setattr(pool, "MOST_IDLE_BYTES", 100 << 20)
    held = [rows_of(1, 2000) for _ in range(10)]
    held.clear()
    assert 80 << 20 < idle_bytes() <= 100 << 20
    assert lazily_freed() >= idle_bytes() - pool._KEPT_BYTES - (1 << 20)
    assert (rows_of(2, 2000) == 2).all()
    before = idle_bytes()
    rows_of(1, 14_000)  # Larger than the bound, so it displaces nothing.
    assert idle_bytes() == before


def test_a_small_tensor_does_not_hold_a_large_ones_memory():
    address = rows_of(1, 4096).data_ptr()
    assert rows_of(1, 1025).data_ptr() != address


def test_a_loop_with_changing_sizes_stays_flat():
    sizes = random.Random(0)
    for _ in range(200):
        rows_of(1, sizes.randint(1, 4096))
    assert idle_bytes() <= 2 * 4096 * 2 * HIDDEN * 4


def test_threads_never_share_a_mapping():
    def work(value):
        return all((rows_of(value, 600 + value) == value).all() for _ in range(30))

    with ThreadPoolExecutor(6) as threads:
        assert all(threads.map(work, range(6)))


def overwrite(rows):
    rows.fill_(5)
    del rows
    sys.exit(0 if (rows_of(6) == 6).all() else 1)


def test_a_forked_child_and_data_loader_workers_have_their_own_memory():
    rows = rows_of(1)
    rows_of(2)
    child = multiprocessing.get_context("fork").Process(target=overwrite, args=(rows,))
    child.start()
    child.join()
    assert child.exitcode == 0 and (rows == 1).all()
    loader = torch.utils.data.DataLoader(
        range(8), None, collate_fn=rows_of, num_workers=2, multiprocessing_context="fork"
    )
    assert [batch.unique().tolist() for batch in list(loader)] == [[value] for value in range(8)]


def test_the_profiler_counts_a_reused_output():
    rows_of(1)
    with torch.profiler.profile(profile_memory=True) as recording:
        rows = rows_of(2)
    assert (
        next(event for event in recording.events() if event.name == "moeroute::permute").cpu_memory_usage == rows.nbytes
    )
