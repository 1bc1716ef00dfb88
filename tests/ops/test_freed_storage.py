"""FSDP and offloading free a tensor's storage and keep its shape. That must raise, not crash or read as absent."""

import pytest
import torch

import moeroute
from moeroute import ArgumentError, ascend
from moeroute.ops.linear import router_logits
from support import LAYOUTS


def calls(inputs):
    """Each function, and arguments of which it reads or writes every tensor."""
    logits, tokens, rows, weights = (inputs.normal(*shape) for shape in [(3, 8), (3, 16), (6, 16), (3, 2)])
    ids, mask, flat = inputs.integers(0, 8, 3, 2), inputs.flags(3), inputs.integers(0, 6, 6)
    plan = moeroute.make_plan(ids, 8)
    projections = inputs.normal(8, 32, 16), inputs.normal(8, 16, 16)

    def under_autocast(*tensors):
        with torch.autocast(inputs.device.type, torch.bfloat16):
            moeroute.apply_experts(*tensors)

    def permute(tokens, slot_to_row, row_to_slot, offsets, out):
        moeroute.permute(tokens, moeroute.Plan(slot_to_row, row_to_slot, None, offsets), zero_tail=False, out=out)

    def grouped(x, weight, ends, **options):
        ascend.npu_grouped_matmul([x], [weight], group_list=ends, **options)

    def permute_by_map(pads, tokens, routing_map, probs):
        options = {"probs": probs, "num_out_tokens": 24, "drop_and_pad": pads}
        ascend.npu_moe_token_permute_with_routing_map(tokens, routing_map, **options)

    def unpermute_padded(rows, index, probs):
        ascend.npu_moe_token_unpermute_with_routing_map(rows, index, (3, 16), probs=probs, drop_and_pad=True)

    return [
        (lambda x, bias, mask: moeroute.gate(x, 2, bias=bias, mask=mask), logits, inputs.normal(8), mask),
        (lambda x, ids: moeroute.route(x, 2, expert_ids=ids), logits, ids),
        (lambda ids: moeroute.make_plan(ids, 8), ids.short()),
        (lambda ids: moeroute.expert_load(ids, 8), ids),
        (permute, tokens, plan.slot_to_row, plan.row_to_slot, plan.offsets, rows),
        (lambda rows, weights: moeroute.unpermute(rows, plan, weights), rows, weights),
        (lambda x, finished: moeroute.moe_gating_top_k_softmax(x, finished), logits, mask),
        (lambda x, ids: moeroute.moe_token_permute_with_ep(x, ids, (0, 6)), tokens, ids),
        (lambda *x: moeroute.moe_token_unpermute_with_ep(*x, 2, (0, 6)), rows, flat, weights),
        (lambda x, ids: ascend.npu_moe_init_routing(x, flat.view(3, 2), ids, 3), tokens, ids),
        (
            lambda *x: ascend.npu_moe_finalize_routing(*x, 2),
            rows,
            tokens,
            tokens,
            inputs.normal(8, 16),
            weights,
            flat,
            ids,
        ),
        (lambda ids, priority: moeroute.make_plan(ids, 8, capacity=1, priority=priority), ids, weights),
        (lambda routing_map, probs: moeroute.choice_from_map(routing_map, 2, probs), logits > 0, logits),
        (lambda x, finished: ascend.npu_moe_gating_top_k_softmax_v2(x, finished=finished), logits, mask),
        (lambda x, table: ascend.npu_moe_gating_top_k(x, 2, input_ids=flat[:3], tid2eid=table), logits, ids),
        (lambda x, ids, scale: ascend.npu_moe_init_routing_v2(x, ids, scale=scale), tokens, ids, inputs.normal(3)),
        (lambda x, scale: ascend.npu_moe_init_routing_v2(x, ids, scale=scale, quant_mode=1), tokens, rows[:1]),
        (lambda x, sizes: ascend.npu_clipped_swiglu(x, group_index=sizes), rows, flat),
        (grouped, rows, projections[1][:6], flat.long()),
        (lambda x, weight, ends: grouped(x, weight, ends, group_type=2), tokens, projections[1][0], flat),
        (lambda x, weight: ascend.npu_grouped_matmul([x], [weight]), rows.double(), projections[1][0].double()),
        (lambda *tensors: permute_by_map(False, *tensors), tokens, logits > 0, logits),
        (lambda *tensors: permute_by_map(True, *tensors), tokens, logits > 0, logits),
        (unpermute_padded, rows, flat, weights),
        (moeroute.load_balancing_loss, logits, ids),
        (moeroute.z_loss, logits, mask),
        (lambda bias, load: moeroute.update_selection_bias(bias, load, 0.1), inputs.normal(8), inputs.normal(8)),
        (router_logits, tokens, inputs.normal(8, 16, dtype=torch.bfloat16)),
        (moeroute.apply_experts, tokens, ids, weights, *projections),
        (under_autocast, tokens, ids, weights, *projections),
    ]


@pytest.mark.parametrize("layout", ["contiguous", "odd_offset", "transposed"])
def test_every_tensor_of_every_call(inputs, layout):
    for function, *tensors in calls(inputs):
        for position, tensor in enumerate(tensors):
            if layout == "transposed" and function.__name__ == "permute" and position == 4:
                continue
            spoilt = LAYOUTS[layout](tensor.clone())
            arguments = [*tensors[:position], spoilt, *tensors[position + 1 :]]
            function(*arguments)
            spoilt.untyped_storage().resize_(0)
            try:
                function(*arguments)
                message = "no error"
            except ArgumentError as error:  # Not pytest.raises, whose report would print the tensor.
                message = str(error)
            assert "freed" in message, (function.__name__, position)


def test_a_negative_or_conjugate_view(inputs):
    plan, values = moeroute.make_plan(inputs.integers(0, 8, 3, 2), 8), inputs.normal(3, 16).cfloat()
    conjugate, negative = values.conj(), values.conj().imag
    values.untyped_storage().resize_(0)
    with pytest.raises(ArgumentError, match="freed"):
        moeroute.permute(conjugate, plan)
    with pytest.raises(ArgumentError, match="freed"):
        moeroute.gate(negative, 2)
    with pytest.raises(ArgumentError, match="freed"):
        ascend.npu_swiglu(negative, 1)


def test_a_tensor_freed_between_forward_and_backward(inputs):
    logits = inputs.normal(3, 8).requires_grad_()
    loss = moeroute.gate(logits, 2).weights.sum()
    logits.untyped_storage().resize_(0)
    with pytest.raises(ArgumentError, match=r"logits must be .* freed"):
        loss.backward()
