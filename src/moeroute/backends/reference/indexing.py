"""Indexing that is safe for any index value and never waits for the device."""

from torch import Tensor


def locate(start: int, end: int, index: Tensor) -> tuple[Tensor, Tensor]:
    """The row that each index names, or the one just past the window where it names none; and where it names one."""
    index = index.long()
    named = (index >= start) & (index < end)
    return (index - start).where(named, end - start), named


def add_at(totals: Tensor, index: Tensor, terms: Tensor) -> Tensor:
    """totals[index] += terms along the first axis, by whichever call sums in a fixed order on this device."""
    if totals.is_cuda:
        return totals.index_put_((index,), terms, accumulate=True)
    return totals.index_add_(0, index, terms)
