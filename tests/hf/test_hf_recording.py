"""`record_routing`."""

import copy
import gc
import inspect
import pickle
import weakref
from concurrent.futures import ThreadPoolExecutor

import pytest
import torch

from moeroute import ArgumentError, hf
from support.hf import FAMILIES, enable_checkpointing, prompt, tiny_model, transformers
from support.routing import chosen, is_untouched, left_padding, overheard, patched

pytestmark = pytest.mark.usefixtures("one_thread")
GREEDY = {"max_new_tokens": 4, "do_sample": False}


@pytest.fixture(scope="module")
def model():
    return patched()


def load_of(ids):
    return torch.stack([layer[layer >= 0].bincount(minlength=8) for layer in ids.unbind(2)])


def assert_holds(recording, expected):
    torch.testing.assert_close(recording.expert_ids, expected, rtol=0, atol=0)
    assert torch.equal(recording.load, load_of(expected))


def assert_records_generation(model, mask=None, **options):
    ids = prompt()[: 1 if mask is None else 2]
    with hf.record_routing(model) as recording:
        sequences = model.generate(ids, attention_mask=mask, **GREEDY | options)[:, :-1]
    real = torch.ones_like(sequences, dtype=torch.bool)
    if mask is not None:
        real[:, :9] = mask
    expected = chosen(model, sequences, attention_mask=real, position_ids=(real.cumsum(1) - 1).clamp(min=0))
    assert_holds(recording, expected.masked_fill(~real[..., None, None], -1))


@pytest.mark.parametrize("family", [family for family in FAMILIES if family != "llama4_text"])
def test_a_recording_holds_what_the_experts_were_given(family):
    model = tiny_model(family, implementation="moeroute")
    with hf.record_routing(model) as recording:
        ids = chosen(model, prompt(), attention_mask=left_padding())
    assert_holds(recording, ids.masked_fill(~left_padding()[..., None, None], -1))
    assert is_untouched(model)


@pytest.mark.parametrize("is_hooked", [False, True])
def test_llama_4(is_hooked):
    model, logits = patched("llama4_text", num_hidden_layers=3, moe_layers=[0, 2]), []
    for index in (0, 2):
        block = model.model.layers[index].feed_forward
        block.register_forward_hook(lambda _, args, output: logits.append(output[1]))
        if is_hooked:  # The block then runs its own code, which has no ids.
            block.router.register_forward_hook(lambda *_: None)
    with hf.record_routing(model) as recording:
        model(prompt())
    assert_holds(recording, torch.stack(logits, 1).topk(2).indices.view(2, 9, 2, 2).int())


def test_layers_that_differ_in_k_are_padded():
    model = patched("hunyuan_v1_moe", moe_topk=[1, 3])
    with hf.record_routing(model) as recording, overheard(model) as seen:
        model(prompt())
    first, second = recording.expert_ids.flatten(0, 1).unbind(1)
    assert (torch.equal(first[:, :1], seen[0]), torch.equal(second, seen[1])) == (True, True)
    assert (first[:, 1:] == -1).all()


@pytest.mark.parametrize(
    "options",
    [{}, {"cache_implementation": "static"}, {"use_cache": False}, {"prefill_chunk_size": 4}],
    ids=["dynamic", "static", "no cache", "chunked"],
)
def test_the_passes_of_generate_are_joined(model, options):
    assert_records_generation(model, left_padding().long(), **options)


@pytest.mark.parametrize(
    ("family", "options"),
    [("mixtral", {"sliding_window": 4}), ("gpt_oss", {"sliding_window": 4}), ("nemotron_h", {}), ("deepseek_v32", {})],
)
def test_padding_is_found_in_each_kind_of_prepared_mask(family, options):
    assert_records_generation(patched(family, **options), left_padding().long(), cache_implementation="static")


def test_padding_is_found_in_flex_attentions_mask():
    from torch.nn.attention.flex_attention import create_block_mask

    from moeroute.hf.spans import Span

    real = left_padding()
    mask = create_block_mask(lambda row, head, query, key: (key <= query + 2) & real[row, key], 2, 1, 7, 9, "cpu")
    assert torch.equal(Span(2, 2, 9, None, mask, None).padding(), ~real[:, 2:])


def test_assisted_decoding_keeps_only_the_accepted_tokens(model):
    assistant = patched(num_hidden_layers=1)
    assistant.generation_config.assistant_confidence_threshold = 0
    with overheard(model) as seen:
        assert_records_generation(model, assistant_model=assistant, max_new_tokens=8)
    assert sum(map(len, seen[:-2:2])) > 9 + 7  # Some were rejected.


def test_a_cache_whose_first_layer_holds_no_positions():
    model = patched("minimax", layer_types=["linear_attention", "full_attention"], block_size=8)
    given = torch.rand(2, 12, 2, 8).topk(2).indices.int()
    with hf.replay_routing(model, given), hf.record_routing(model) as recording, overheard(model) as seen:
        model.generate(prompt(), attention_mask=left_padding().long(), **GREEDY)
    assert torch.equal(seen[-1], given[:, -1, -1].long())
    given[:, :9][~left_padding()] = -1
    assert_holds(recording, given)


def test_rows_that_move_in_the_cache_are_another_batch(model):
    with hf.record_routing(model) as recording:
        name, cache = [*model(prompt()[:, :5], use_cache=True).items()][1]
        cache.batch_select_indices(torch.tensor([1, 0]))
        model(prompt().flip(0)[:, 5:], **{name: cache})
    assert torch.equal(recording.load, load_of(chosen(model, prompt())))
    with pytest.raises(ArgumentError, match="2 batches"):
        _ = recording.expert_ids


@torch.no_grad()
def run_cached(model, ids, cache=None):
    cache = transformers.DynamicCache(config=model.config) if cache is None else cache
    model(ids, **{"cache" if "cache" in inspect.signature(model.forward).parameters else "past_key_values": cache})
    return cache


@pytest.mark.parametrize("use_cache", [True, False])
def test_another_sequences_cache_of_the_right_length_is_another_batch(model, use_cache):
    ours, theirs = prompt(), prompt().index_fill(1, torch.tensor(0), 1)  # Only their first tokens differ.
    other = run_cached(model, theirs[:, :5])
    with hf.record_routing(model) as recording:
        model(ours[:, :5], use_cache=use_cache)
        run_cached(model, theirs[:, 5:], other)
    expected = torch.cat([chosen(model, ours)[:, :5], chosen(model, theirs)[:, 5:]], 1)
    assert torch.equal(recording.load, load_of(expected))
    with pytest.raises(ArgumentError, match="2 batches"):
        _ = recording.expert_ids


def rebuilt(cache, other):
    for index, layer in enumerate(cache.layers):
        other.update(layer.keys.clone(), layer.values.clone(), index)
    return other


def static_cache(model):
    return transformers.StaticCache(config=model.config, max_cache_len=12)


@pytest.mark.parametrize(
    ("options", "first", "change"),
    [
        ({}, None, lambda model, cache: copy.copy(cache)),
        ({}, None, lambda model, cache: pickle.loads(pickle.dumps(cache))),
        ({}, None, lambda model, cache: rebuilt(cache, transformers.DynamicCache())),
        ({}, None, lambda model, cache: rebuilt(cache, static_cache(model))),
        ({}, static_cache, lambda model, cache: copy.deepcopy(cache)),
        ({"sliding_window": 4}, None, lambda model, cache: copy.deepcopy(cache)),
        ({"sliding_window": 4}, static_cache, lambda model, cache: copy.deepcopy(cache)),
    ],
    ids=["shallow", "pickled", "rebuilt", "made static", "static", "sliding", "static and sliding"],
)
def test_a_copy_of_the_cache_goes_on_with_its_sequence(options, first, change):
    model = patched(**options)
    with hf.record_routing(model) as recording:
        cache = run_cached(model, prompt()[:, :5], first and first(model))
        run_cached(model, prompt()[:, 5:], change(model, cache))
    assert_holds(recording, chosen(model, prompt()))


def test_a_cache_that_is_cropped_and_copied_goes_on_with_its_sequence(model):
    with hf.record_routing(model) as recording:
        cache = copy.copy(run_cached(model, prompt()[:, :3]))
        run_cached(model, prompt()[:, 3:7], cache).crop(-2)
        run_cached(model, prompt()[:, 5:], copy.deepcopy(cache))
    assert_holds(recording, chosen(model, prompt()))


@pytest.mark.parametrize("use_cache", [True, False])
def test_beam_search_is_refused(model, use_cache):
    with pytest.raises(ArgumentError, match="beam search"), hf.record_routing(model):
        model.generate(prompt(), num_beams=2, num_return_sequences=2, use_cache=use_cache, **GREEDY)
    assert is_untouched(model)


def test_positions_cached_before_the_block_are_unknown_and_the_cache_is_left_as_it_was(model):
    cache, name = transformers.DynamicCache(config=model.config), "past_key_values"
    name = "cache" if "cache" in model(prompt()) else name
    model(prompt()[:, :4], **{name: cache})
    attributes, expected = set(vars(cache)), chosen(model, prompt())
    with hf.record_routing(model) as outer, hf.record_routing(model) as inner, torch.no_grad():
        model(inputs_embeds=model.model.embed_tokens(prompt()[:, 4:]), **{name: cache})
        copy.deepcopy(cache).crop(-2)
    expected[:, :4] = -1
    assert_holds(outer, expected)
    assert_holds(inner, expected)
    assert set(vars(cache)) == attributes


def test_a_recording_keeps_no_cache_alive(model):
    gc.disable()
    try:
        with hf.record_routing(model):
            cache = weakref.ref(model(prompt(), use_cache=True)[1])
            assert cache() is None
    finally:
        gc.enable()


def test_unrelated_batches_have_a_load_but_no_ids(model):
    batches = [prompt()[:, :5], prompt().flip(1), prompt()[:1]]
    with hf.record_routing(model) as recording:
        with pytest.raises(ArgumentError, match="nothing is recorded"):
            _ = recording.expert_ids
        for ids in batches:
            model(ids, use_cache=False)
    assert torch.equal(recording.load, sum(load_of(chosen(model, ids)) for ids in batches))
    with pytest.raises(ArgumentError, match="3 batches"):
        _ = recording.expert_ids


@pytest.mark.parametrize("reentrant", [False, True])
def test_recomputation_adds_nothing(model, reentrant):
    trained = copy.deepcopy(model).train()
    enable_checkpointing(trained, use_reentrant=reentrant)
    with hf.record_routing(trained) as recording:
        trained(prompt(), labels=prompt(), use_cache=False).loss.backward()
    assert_holds(recording, chosen(model, prompt()))


def test_failed_passes_other_threads_and_copies_add_nothing(model):
    with hf.record_routing(model) as recording, ThreadPoolExecutor(1) as thread:
        with pytest.raises(IndexError):
            model(prompt() + 64)
        thread.submit(model, prompt()[:1]).result()
        copy.deepcopy(model)(prompt()[:1])
        pickle.loads(pickle.dumps(model))(prompt()[:1])
        model(prompt())
    model(prompt()[:1])
    assert_holds(recording, chosen(model, prompt()))


def test_what_cannot_be_recorded_is_refused(model):
    for other, message in [(tiny_model("mixtral"), "patch first"), (torch.nn.Linear(1, 1), "a transformers model")]:
        with pytest.raises(ArgumentError, match=message), hf.record_routing(other):
            pass
    with (
        pytest.raises(ArgumentError, match="pass one of those"),
        hf.record_routing(torch.nn.Sequential(model, patched())),
    ):
        pass
    with pytest.raises(ArgumentError, match="positions are unknown"), hf.record_routing(model):
        model.model.layers[0].mlp(torch.zeros(1, 2, 32))
