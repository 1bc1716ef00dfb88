"""Which kernels serve each product."""

from torch import Tensor, int32

from moeroute.backends import reference, unfused
from moeroute.backends.formats import matrix_shape
from moeroute.backends.protocol import Addends, GemmInputs, GemmLaunch, GemmSpec, OuterLaunch, OuterSpec
from moeroute.backends.reference.products import by_matmul
from moeroute.backends.triton.compiler import architecture
from moeroute.backends.triton.gemm.grouped import RowsLaunch, grouped_gemm
from moeroute.backends.triton.gemm.outer import grouped_outer
from moeroute.backends.triton.gemm.pytorch import is_plain, with_grouped_mm, with_widening_mm
from moeroute.backends.triton.routing.permute import permute
from moeroute.backends.triton.routing.unpermute import unpermute
from moeroute.runtime.memory import allocator
from moeroute.runtime.metadata import Fixed, Maybe, Rows, contiguous

_AMPERE = 80  # On older GPUs Triton does not use the tensor cores.


def gemm(spec: GemmSpec, inputs: GemmInputs) -> GemmLaunch:
    rows = inputs.rows
    is_for_cublas = inputs.offsets is None and is_plain(spec, inputs) and not spec.widens
    if is_for_cublas or architecture(rows.device) < _AMPERE:
        return unfused.gemm(permute, by_matmul(spec, inputs), unpermute, spec, inputs)
    multiply = grouped_gemm(spec, inputs)
    if is_plain(spec, inputs) and inputs.bias is None:
        if inputs.offsets is None:
            multiply = with_widening_mm(multiply, spec, inputs)
        elif not spec.widens:
            multiply = with_grouped_mm(multiply, spec, inputs)
    return _with_combining(multiply, spec, inputs)


def _with_combining(multiply: RowsLaunch, spec: GemmSpec, inputs: GemmInputs) -> GemmLaunch:
    """Where the spec combines, a second launch does: a token's rows are in many programs, and atomics have no order."""
    device, dtype = inputs.rows.device, inputs.rows.dtype
    n, _ = matrix_shape(spec.format, inputs.weight, spec.transposes)
    results, index = contiguous(device, dtype, n), contiguous(device, int32, spec.k)
    new_out = allocator(device, dtype, n)
    combine = unpermute(spec.k, results, index, inputs.weights, Addends()) if spec.combines else None

    def launch(
        rows: Tensor,
        weight: Tensor,
        bias: Maybe,
        low: Maybe,
        lora: Maybe,
        offsets: Maybe,
        slot_to_row: Maybe,
        row_to_slot: Maybe,
        weights: Maybe,
        pre_activations: Maybe,
    ) -> Tensor:
        rows = multiply(rows, weight, bias, low, lora, offsets, row_to_slot, pre_activations)
        if combine is None or slot_to_row is None:
            return rows
        out = new_out(slot_to_row.shape[0])
        combine(out.shape[0], 0, rows.shape[0], rows, slot_to_row, weights, out)
        return out

    return launch


def outer(spec: OuterSpec, left: Rows, right: Rows, offsets: Fixed | None) -> OuterLaunch:
    if offsets is None or architecture(left.device) < _AMPERE:
        return reference.outer(spec, left, right, offsets)
    return grouped_outer(spec, left, right, offsets)
