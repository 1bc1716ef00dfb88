"""The mean of a loss's terms: over each sequence's real tokens, and then over the sequences that have any."""

from collections.abc import Callable

from moeroute.backends.cpu.jit.memory import read, write
from moeroute.backends.cpu.jit.signature import OptionalPointer, Pointer
from moeroute.backends.cpu.jit.values import F32, F64, I32
from moeroute.backends.cpu.routing.kernels.loss import is_real


def build() -> Callable[..., None]:
    def mean_loss(
        part: int,
        parts: int,
        sequences: int,
        length: int,
        experts: int,
        ids: OptionalPointer,
        itemsize: int,
        k: int,
        mask: OptionalPointer,
        loads: OptionalPointer,
        terms: Pointer,
        result: Pointer,
        factor: Pointer,
    ) -> None:
        occupied, mean = 0, 0.0
        for sequence in range(sequences):
            for token in range(sequence * length, (sequence + 1) * length):
                if is_real(token, ids, itemsize, k, mask, loads != 0):
                    occupied += 1
                    break
        for sequence in range(sequences):
            real, summed, slots = 0, 0.0, 0
            for token in range(sequence * length, (sequence + 1) * length):
                if is_real(token, ids, itemsize, k, mask, loads != 0):
                    real, summed = real + 1, summed + read(F64, terms, token)
            for expert in range(experts if loads else 0):
                slots += read(I32, loads, sequence * experts + expert)
            share = (experts / max(slots, 1) if loads else 1.0) / max(real * occupied, 1)
            write(F32, factor, sequence, share)
            mean += summed * share
        write(F32, result, 0, mean)

    return mean_loss
