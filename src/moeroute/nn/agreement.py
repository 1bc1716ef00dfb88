"""How ranks find out that they disagree, before a collective can add up unrelated tensors or abort on their sizes.

At each stage of a pass the ranks first *meet*: each sends the others a stamp that says what it is about to do. The
size of the messages depends only on the group's earlier meetings, so any two meetings can be paired safely, and every
rank reaches the same verdict. A message has room for a *parcel* too, which saves a small batch a collective.
"""

import array
import dataclasses
import enum
from collections import deque
from collections.abc import Callable, Sequence
from typing import Any, NamedTuple
from weakref import WeakKeyDictionary

import torch
from torch import Tensor, distributed
from torch.distributed import ProcessGroup

from moeroute.runtime.errors import ArgumentError

ANY = -1
"""Agrees with every value."""
DTYPES = (torch.float32, torch.float16, torch.bfloat16, torch.float64)
# Bytes of room in one message, and in all that a rank sends. Beyond these a collective of their own costs less.
_ROOM_STEP, _MOST_ROOM, _MOST_ROOM_IN_ALL = 16 << 10, 144 << 10, 512 << 10


class Stage(enum.IntEnum):
    FORWARD_WITHOUT_GRADIENTS = 0
    FORWARD = 1
    BACKWARD_TO_THE_EXPERTS = 2
    BACKWARD_TO_THE_TOKENS = 3
    AVERAGING_GRADIENTS = 4


class Stamp(NamedTuple):
    """Each field is an integer, or a tensor of one that the device has yet to compute. `_RULES` explains most."""

    layer: Any
    dtype: Any
    k: Any
    learning: Any = 0
    stepped: Any = ANY
    selection_bias: Any = 0
    experts: Any = 0
    stage: Any = 0
    forward_pass: Any = 0
    token_count: Any = 0
    same_needs: Any = 0
    tokens: Any = 0
    routing: Any = 0
    gradient: Any = 0
    # The rest may differ.
    rank: Any = 0
    rows: Any = 0
    parcel_bytes: Any = 0
    needs: Any = 0


class _Rule(NamedTuple):
    subject: str
    among: Callable[[Sequence[Stamp], int], list[Sequence[Stamp]]]
    advice: str
    show: Callable[[int], object] | None = None


def _everyone(stamps: Sequence[Stamp], width: int) -> list[Sequence[Stamp]]:
    return [stamps]


def _each_copy(stamps: Sequence[Stamp], width: int) -> list[Sequence[Stamp]]:
    return [stamps[first : first + width] for first in range(0, len(stamps), width)]


def _each_share(stamps: Sequence[Stamp], width: int) -> list[Sequence[Stamp]]:
    return [stamps[first::width] for first in range(width)]


_IN_STEP = "every rank must make the same passes in the same order, so one cannot skip a batch or catch an error alone"
_REPLICATED = 'mode="all_reduce" needs the same tokens, router and loss on every rank'
_RULES = {
    "layer": _Rule("the layer, numbered in the order of sharding,", _everyone, _IN_STEP, int),
    "stage": _Rule("the pass", _everyone, _IN_STEP, lambda stage: Stage(stage).name.lower().replace("_", " ")),
    "forward_pass": _Rule("the forward pass that is being differentiated", _each_copy, _IN_STEP),
    "stepped": _Rule("whether the optimiser has taken a step", _everyone, "skip a step on all ranks or none", bool),
    "dtype": _Rule("the dtype of x", _everyone, "cast and autocast alike", DTYPES.__getitem__),
    "k": _Rule("k", _everyone, "change options on all ranks", int),
    "learning": _Rule("which experts need gradients", _everyone, "freeze them on all ranks or none"),
    "selection_bias": _Rule("selection_bias", _everyone, "all-reduce the load before update_selection_bias"),
    "token_count": _Rule("the number of tokens", _each_copy, _REPLICATED, int),
    "same_needs": _Rule("which tensors need gradients", _each_copy, _REPLICATED),
    "tokens": _Rule("x", _each_copy, _REPLICATED),
    "routing": _Rule("the routing", _each_copy, _REPLICATED),
    "gradient": _Rule("the output's gradient", _each_copy, _REPLICATED),
    "experts": _Rule(
        "each copy of an expert",
        _each_share,
        "initialise with reset_parameters or a checkpoint, clip with moeroute.clip_grad_norm_, and optimise alike",
    ),
}
_HEAD = len(Stamp._fields)  # A message is words of 8 bytes: these, and then the parcel.


@dataclasses.dataclass
class _Record:
    """Of a group's meetings. Even one that ends in a disagreement leaves it the same on every rank."""

    room: int
    meetings: int = 0


_records: WeakKeyDictionary[ProcessGroup, _Record] = WeakKeyDictionary()


class Pass:
    """One forward pass of a layer, and its backward pass. `group` splits the experts; `copies` join their copies.

    The room for a parcel follows the last batch, from `least_room` to `most_room` bytes. So that a recomputation has
    its forward's shapes and bits, nothing that is computed may depend on it but through those two.
    """

    def __init__(self, group: ProcessGroup, copies: Sequence[ProcessGroup], stamp: Stamp, device: torch.device) -> None:
        self.group, self.copies, self.stamp, self.device, self.size = group, copies, stamp, device, group.size()
        self.most_room = min(_MOST_ROOM, _MOST_ROOM_IN_ALL // self.size // 16 * 16)
        self.least_room = min(_ROOM_STEP, self.most_room)
        self.forward = Stage.FORWARD if torch.is_grad_enabled() else Stage.FORWARD_WITHOUT_GRADIENTS
        self._record = _records.get(group) or _records.setdefault(group, _Record(self.least_room))
        self._number = self._record.meetings

    def meet(self, stage: Stage, parcel: Tensor | None = None, **fields: Any) -> Tensor | None:
        """Send `parcel` to every rank of the group, and return theirs, int64 [ranks, ...]. It waits for no device.

        A CUDA graph holds no meetings, since nothing would read their stamps.
        """
        if self.device.type == "cuda" and torch.cuda.is_current_stream_capturing():
            return None
        inbox = self._exchange(stage, parcel, fields)[self.size :]
        when_computed(self._from_all_copies(inbox[:, :_HEAD]), lambda values: _verify(values, self.size))
        return inbox[:, _HEAD:]

    def meet_and_wait(self, parcel: Tensor, **fields: Any) -> tuple[list[Stamp], list[Stamp], Tensor | None]:
        """A forward pass's meeting, which takes `parcel`, an int64 matrix, along if it fits.

        Returns the stamps for each rank, those from each, and the rows of every rank's parcel if all of them fitted.
        """
        size, room = self.size, self._record.room
        mail = self._exchange(
            self.forward, parcel if parcel.nbytes <= room else None, fields | {"parcel_bytes": parcel.nbytes}
        )
        heads = mail.narrow(1, 0, _HEAD)
        values = (torch.cat([heads, self._from_all_copies(heads[size:])]) if self.copies else heads).tolist()
        _verify(values[2 * size if self.copies else size :], size)
        stamps = [*map(Stamp._make, values[: 2 * size])]
        lengths = [stamp.parcel_bytes for stamp in stamps[size:]]
        longest = max(lengths)
        steps = -(-longest // _ROOM_STEP) if 0 < longest <= self.most_room else 1
        self._record.room = min(steps * _ROOM_STEP, self.most_room)
        if longest > room:
            return stamps[:size], stamps[size:], None
        if min(lengths) == longest:
            arrived = mail[size:, _HEAD : _HEAD + longest // 8]
        else:
            arrived = torch.cat([mail[size + rank, _HEAD : _HEAD + length // 8] for rank, length in enumerate(lengths)])
        return stamps[:size], stamps[size:], arrived.reshape(sum(lengths) // (8 * parcel.shape[1]), parcel.shape[1])

    def _exchange(self, stage: Stage, parcel: Tensor | None, fields: dict[str, Any]) -> Tensor:
        """The messages to each rank and then those from each, as rows of int64."""
        stamp = self.stamp._replace(stage=stage, forward_pass=self._number, rank=distributed.get_rank(), **fields)
        known = [value if isinstance(value, int) else 0 for value in stamp]
        head = torch.frombuffer(array.array("q", known), dtype=torch.int64)
        if self.device.type != "cpu":
            head = head.pin_memory().to(self.device, non_blocking=True)
        mail = head.new_empty((2 * self.size, _HEAD + self._record.room // 8))
        outbox, inbox = mail.chunk(2)
        outbox.narrow(1, 0, _HEAD).copy_(head)
        for position, value in enumerate(stamp):
            if not isinstance(value, int):
                outbox[:, position] = value
        if parcel is not None:
            outbox.view(parcel.dtype).narrow(1, 8 * _HEAD // parcel.itemsize, parcel.numel()).copy_(parcel.reshape(-1))
        self._record.meetings += 1
        distributed.all_to_all_single(inbox, outbox, group=self.group)
        return mail

    def _from_all_copies(self, heads: Tensor) -> Tensor:
        for group in self.copies:
            passed_on = heads.repeat(group.size(), 1)
            distributed.all_to_all_single(heads := torch.empty_like(passed_on), passed_on, group=group)
        return heads


def _verify(values: list[list[int]], width: int) -> None:
    columns = dict(zip(Stamp._fields, zip(*values, strict=True), strict=True))
    for name in [name for name in _RULES if len(set(columns[name])) > 1]:
        subject, among, advice, show = _RULES[name]
        for stamps in among([*map(Stamp._make, values)], width):
            ranks = {getattr(stamp, name): stamp.rank for stamp in reversed(stamps)}
            ranks.pop(ANY, None)
            if len(ranks) > 1:
                (a, first), (b, second), *_ = sorted(ranks.items(), key=lambda item: item[1])
                found = f"differed on ranks {first} and {second}"
                if show is not None:
                    found = f"was {show(a)} on rank {first} and {show(b)} on rank {second}"
                raise ArgumentError(f"{subject} must be the same on every rank, but {found}: {advice}")


_unread: deque[tuple[torch.Event, Tensor, Callable[[Any], None]]] = deque()


def when_computed(values: Tensor, check: Callable[[Any], None]) -> None:
    """Call `check(values.tolist())`: now on the CPU, and elsewhere in the first later call that need not wait."""
    if values.is_cpu:
        return check(values.tolist())
    on_host, copied = values.to("cpu", non_blocking=True), torch.Event(values.device)
    copied.record()
    _unread.append((copied, on_host, check))
    while _unread and _unread[0][0].query():
        _, on_host, check = _unread.popleft()
        check(on_host.tolist())


def bits_of(tensor: Tensor, dtype: torch.dtype) -> Tensor:
    """The bits of each row as integers of `dtype`."""
    return (tensor if tensor.stride(-1) == 1 else tensor.clone(memory_format=torch.contiguous_format)).view(dtype)


def checksum(tensor: Tensor) -> Tensor:
    """Of the bits and the order of the rows. It is integer arithmetic, so it is the same on every device."""
    rows = bits_of(tensor, torch.int16).sum(-1, dtype=torch.int32).view(-1)
    return (rows * torch.arange(1, 2 * len(rows) + 1, 2, device=rows.device)).sum()


def as_bits(*flags: bool) -> int:
    return sum(flag << bit for bit, flag in enumerate(flags))


def gather(value: Any, groups: Sequence[ProcessGroup]) -> list[Any]:
    """Every rank's `value`, from a mesh with these axes. It pickles and waits, so it is for setting up."""
    values = [value]
    for group in reversed(groups):
        parts: list[Any] = [None] * group.size()
        distributed.all_gather_object(parts, values, group)
        values = [value for part in parts for value in part]
    return values


def check_same(settings: dict[str, Any], groups: Sequence[ProcessGroup], advice: str = "") -> None:
    """Raise on every rank unless all have the same `settings`, of which `...` agrees with any."""
    everyone = gather((distributed.get_rank(), settings), groups)
    for name in dict.fromkeys(name for _, theirs in everyone for name in theirs):
        values = [(rank, theirs.get(name, "the default")) for rank, theirs in everyone if theirs.get(name) is not ...]
        for rank, value in values:
            if value != values[0][1]:
                found = f"{values[0][1]} on rank {values[0][0]} and {value} on rank {rank}"
                raise ArgumentError(f"{name} must be the same on every rank, but was {found}{advice}")
