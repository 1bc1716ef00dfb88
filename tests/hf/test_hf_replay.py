"""`replay_routing`, against an unpatched model whose top-k is forced."""

import contextlib
import copy
import functools
import weakref
from concurrent.futures import ThreadPoolExecutor

import pytest
import torch
from torch.utils.checkpoint import checkpoint

from moeroute import ArgumentError, hf
from support.hf import FAMILIES, compiled, enable_checkpointing, output_and_gradients, prompt, tiny_model
from support.layers import assert_matches
from support.routing import Forced, chosen, is_untouched, left_padding, patched, random_ids

pytestmark = pytest.mark.usefixtures("one_thread")
each_kind = pytest.mark.parametrize("reentrant", [False, True], ids=["non-reentrant", "reentrant"])
assert_equal = functools.partial(torch.testing.assert_close, rtol=0, atol=0)
REPLACED = [family for family, (_, reason) in FAMILIES.items() if reason is None]
OPTIONS = {
    "deepseek_v2": {"topk_method": "greedy"},  # Its own code gives no weight to an expert of a dropped group.
    "deepseek_v3": {"num_hidden_layers": 3, "first_k_dense_replace": 1},
}


@pytest.fixture(scope="module")
def model():
    return patched()


def for_training(model, reentrant=None):
    model = copy.deepcopy(model).train()
    if reentrant is not None:
        enable_checkpointing(model, use_reentrant=reentrant)
    return model


def loss_under(ids, model, call=None):
    with contextlib.nullcontext() if ids is None else hf.replay_routing(model, ids):
        return (model if call is None else call)(prompt(), labels=prompt(), use_cache=False).loss


def gradients(model, *losses):
    for loss in losses:
        loss.backward()
    return {name: parameter.grad for name, parameter in model.named_parameters() if parameter.requires_grad}


def plain_gradients(model, ids):
    model = for_training(model)
    return gradients(model, loss_under(ids, model))


@pytest.mark.parametrize("family", REPLACED)
def test_routers_weigh_the_given_experts(family):
    model = tiny_model(family, **OPTIONS.get(family, {}))
    ids = random_ids(layers=1 if family == "nemotron_h" else 2)
    ids[0, 2], ids[1, 3, 0], ids[:, 7:] = -1, -1, -1
    with Forced(ids) as forced:
        expected = output_and_gradients(copy.deepcopy(model).double())
    assert not forced.layers
    hf.patch(model)
    with hf.replay_routing(model, ids[:, :7]):
        actual = output_and_gradients(model)
    assert_matches(actual, {name: value.float() for name, value in expected.items()})
    assert is_untouched(model)


@pytest.mark.parametrize("family", ["mixtral", "deepseek_v3"])
def test_replaying_a_models_own_choice_changes_no_bit(family):
    model = patched(family).bfloat16()
    with hf.record_routing(model) as recording, torch.inference_mode():
        model(prompt())
    expected = output_and_gradients(model)
    with hf.replay_routing(model, recording.expert_ids):
        assert_equal(output_and_gradients(model), expected)


@pytest.mark.parametrize("options", [{}, {"cache_implementation": "static"}, {"use_cache": False}], ids=str)
def test_generation_takes_the_next_positions_in_turn(model, options):
    ids = random_ids(positions=11)
    with hf.replay_routing(model, ids), hf.record_routing(model) as recording:
        model.generate(prompt(), attention_mask=left_padding().long(), max_new_tokens=5, do_sample=False, **options)
    ids[0, :3] = -1
    assert_equal(recording.expert_ids[:, :11], ids)
    assert recording.expert_ids.shape[1] == 13
    assert (recording.expert_ids[:, 11:] >= 0).all()


def test_one_missing_id_drops_that_slot_and_the_innermost_block_wins(model):
    outer, inner = random_ids(seed=1), random_ids()
    inner[0, 0, 0, 1] = -1
    with hf.replay_routing(model, outer):
        with hf.replay_routing(model, inner):
            assert_equal(chosen(model, prompt()), inner)
        assert_equal(chosen(model, prompt()), outer)


@pytest.mark.parametrize("dtype", [torch.uint8, torch.uint16, torch.int64])
def test_any_integer_type_and_strides_will_do(model, dtype):
    with hf.replay_routing(model, random_ids().to(dtype).mT.contiguous().mT):
        assert_equal(chosen(model, prompt()), random_ids())


@each_kind
def test_each_recomputation_has_its_own_forwards_ids(model, reentrant):
    def run(model):
        changed = random_ids()
        losses = [loss_under(ids, model) for ids in (changed, None, random_ids(seed=1))]
        changed.zero_()
        with hf.replay_routing(model, random_ids(seed=2)):
            sum(losses).backward(retain_graph=True)
        return gradients(model, *losses)

    checkpointed = for_training(model, reentrant)
    assert_equal(run(checkpointed), run(for_training(model)))
    assert is_untouched(checkpointed)  # Now that the graphs have gone.


@each_kind
@pytest.mark.parametrize("outer", [False, True])
def test_nested_checkpoints(model, reentrant, outer):
    nested = for_training(model, reentrant)

    def twice(forward, x, **kwargs):
        return checkpoint(functools.partial(forward, **kwargs), x, use_reentrant=outer)

    for layer in nested.model.layers:
        layer.forward = functools.partial(twice, layer.forward)
    assert_equal(gradients(nested, loss_under(random_ids(), nested)), plain_gradients(model, random_ids()))


def test_a_checkpoint_of_the_whole_model(model):
    whole = for_training(model)
    loss = loss_under(random_ids(), whole, functools.partial(checkpoint, whole, use_reentrant=False))
    assert_equal(gradients(whole, loss), plain_gradients(model, random_ids()))

    whole, one = for_training(model, reentrant=True), torch.ones((), requires_grad=True)
    with pytest.raises(ArgumentError, match="open the block inside"), hf.replay_routing(whole, random_ids()):
        checkpoint(lambda one: one * loss_under(None, whole), one, use_reentrant=True)
    loss = checkpoint(lambda one: one * loss_under(random_ids(), whole), one, use_reentrant=True)
    assert_equal(gradients(whole, loss), plain_gradients(model, random_ids()))


def test_a_loss_that_a_hook_makes_inside_a_checkpoint(model):
    def run(model):
        losses = []
        model.model.layers[1].mlp.gate.register_forward_hook(lambda _, args, out: losses.append(out[1].square().sum()))
        loss_under(random_ids(), model)
        return gradients(model, losses[0])

    assert_equal(run(for_training(model, reentrant=False)), run(for_training(model)))


@each_kind
def test_threads_whose_nodes_have_the_same_numbers(model, reentrant):
    shared, losses = for_training(model, reentrant), []
    for ids in (None, random_ids(), random_ids(seed=1)):
        with ThreadPoolExecutor(1) as thread:
            losses.append((ids, thread.submit(loss_under, ids, shared).result()))
    for ids, loss in losses:
        shared.zero_grad()
        assert_equal(gradients(shared, loss), plain_gradients(model, ids))


@each_kind
def test_a_backward_pass_that_failed_leaves_nothing_to_the_next(model, reentrant):
    trained = for_training(model, reentrant)
    failing, usual = loss_under(random_ids(), trained), loss_under(None, trained)
    with trained.model.layers[0].mlp.gate.weight.register_hook(lambda _: 1 / 0), pytest.raises(ZeroDivisionError) as _:
        failing.backward()
    trained.zero_grad()
    assert_equal(gradients(trained, usual), plain_gradients(model, None))


def test_a_graph_does_not_keep_the_model_alive_once_it_has_gone(model):
    trained = for_training(model, reentrant=False)
    loss, router = loss_under(random_ids(), trained), weakref.ref(trained.model.layers[0].mlp.gate)
    del trained, loss
    assert router() is None


def test_other_models_other_threads_and_later_calls_are_routed_as_usual(model):
    usual, other = chosen(model, prompt()), copy.deepcopy(model)
    with contextlib.suppress(IndexError), hf.replay_routing(model, random_ids()), ThreadPoolExecutor(1) as thread:
        assert_equal(thread.submit(chosen, model, prompt()).result(), usual)
        assert_equal(chosen(other, prompt()), usual)
        model(prompt() + 64)
    assert is_untouched(model)
    assert_equal(chosen(model, prompt()), usual)


def test_under_peft(model):
    peft = pytest.importorskip("peft")
    targets = ["experts.gate_up_proj", "gate.weight"]
    config = peft.LoraConfig(r=2, target_modules=["q_proj"], target_parameters=targets, init_lora_weights=False)
    adapted = peft.get_peft_model(for_training(model), config)
    checkpointed = for_training(adapted, reentrant=False)
    with hf.record_routing(checkpointed) as recording:
        loss = loss_under(random_ids(), checkpointed)
    assert_equal(recording.expert_ids, random_ids())
    assert_equal(gradients(checkpointed, loss), plain_gradients(adapted, random_ids()))


@pytest.mark.parametrize("patch_first", [False, True])
def test_routers_and_experts_that_peft_trains_whole(model, patch_first):
    peft = pytest.importorskip("peft")
    config = peft.LoraConfig(target_modules=["q_proj"], modules_to_save=["gate", "experts"])
    adapted = peft.get_peft_model(copy.deepcopy(model) if patch_first else tiny_model("mixtral"), config)
    if not patch_first:
        report = hf.patch(adapted)
        assert (len(report.patched), report.skipped) == (4, {})
    for adapter in (contextlib.nullcontext, adapted.disable_adapter):
        with adapter(), hf.replay_routing(adapted, random_ids()), hf.record_routing(adapted) as recording:
            adapted(prompt())
        assert_equal(recording.expert_ids, random_ids())


def test_a_model_that_accelerate_has_offloaded(model):
    offloaded = pytest.importorskip("accelerate").cpu_offload(tiny_model("mixtral"), "cpu")
    assert hf.patch(offloaded).skipped == {}
    with hf.replay_routing(offloaded, random_ids()), hf.replay_routing(model, random_ids()), torch.no_grad():
        assert_matches(offloaded(prompt()).logits, model(prompt()).logits)


@pytest.mark.slow
def test_compiled_models_follow_each_block(model):
    model = copy.deepcopy(model)
    whole, broken = compiled(model, "eager"), torch.compile(model, backend="eager")
    usual = whole(prompt()).logits
    with pytest.raises(Exception, match="fullgraph=False"), hf.replay_routing(model, random_ids()):
        whole(prompt())
    for seed in (0, 1):
        with hf.replay_routing(model, random_ids(seed=seed)), hf.record_routing(model) as recording:
            broken(prompt())
        assert_equal(recording.expert_ids, random_ids(seed=seed))
        assert_equal(broken(prompt()).logits, usual)


@pytest.mark.slow
@each_kind
def test_compiled_checkpoints(model, reentrant):
    torch.compiler.reset()
    trained = for_training(model, reentrant)
    call = torch.compile(trained, backend="aot_eager")
    for ids in (None, random_ids(), None, random_ids(seed=1)):
        trained.zero_grad()
        assert_matches(gradients(trained, loss_under(ids, trained, call)), plain_gradients(model, ids))


@pytest.mark.parametrize(
    ("ids", "message"),
    [
        (random_ids().tolist(), "integer tensor.*list"),
        (random_ids().float(), "integer tensor.*float32"),
        (random_ids().to("meta"), "with data"),
        (random_ids()[0], r"ending in \[2, 2\]"),
        (random_ids(layers=3), r"ending in \[2, 2\]"),
        (random_ids()[..., :1], r"ending in \[2, 2\]"),
        (random_ids() + 1, "from -1 to 7, but was 8"),
        (random_ids() - 2, "from -1 to 7, but was -2"),
        (random_ids().long() + 2**32, "from -1 to 7"),
        (random_ids(batch=3), "batch of 3, but the model was given one of 2"),
    ],
)
def test_bad_ids_are_refused(model, ids, message):
    with pytest.raises(ArgumentError, match=message), hf.replay_routing(model, ids):
        model(prompt())
    assert is_untouched(model)


@pytest.mark.parametrize(
    ("family", "reason"), [("phimoe", "skips: its choice is not a top-k"), ("llama4_text", "skips")]
)
def test_a_skipped_router_is_refused_on_entry(family, reason):
    with pytest.raises(ArgumentError, match=reason), hf.replay_routing(patched(family), random_ids()):
        pass


def test_hash_routers_are_named_and_can_be_left_to_choose():
    model, ids = tiny_model("deepseek_v4", mlp_layer_types=["hash_moe", "moe"]), random_ids()
    assert "by token id in its tid2eid" in hf.patch(model).skipped["model.layers.0.mlp.gate"]
    with pytest.raises(ArgumentError, match=r"tid2eid. Set expert_ids\[:, :, 0\] to -1"), hf.replay_routing(model, ids):
        pass
    ids[:, :, 0] = -1
    with hf.replay_routing(model, ids):
        assert_equal(chosen(model, prompt())[:, :, 1], ids[:, :, 1])


def test_a_router_that_would_ignore_the_ids_is_refused(model):
    with pytest.raises(ArgumentError, match="patch first"), hf.replay_routing(tiny_model("mixtral"), random_ids()):
        pass
    changed = copy.deepcopy(model)
    changed.model.layers[1].mlp.gate.top_k = 3
    with hf.replay_routing(changed, random_ids()):
        with pytest.raises(ArgumentError, match="patch again"):
            changed(prompt())
        hf.unpatch(changed)
        with pytest.raises(ArgumentError, match="unpatched"):
            changed(prompt())
