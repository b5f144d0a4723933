"""`generate` on a compiled causal model gives torch's tokens and logits."""

import copy
from concurrent.futures import ThreadPoolExecutor
from functools import cache
from pathlib import Path

import pytest
import torch

import cocolab
from cocolab.errors import InputError
from tests.support import assert_matches

transformers = pytest.importorskip("transformers")

SIZES = {"vocab_size": 50, "max_position_embeddings": 90, "initializer_range": 0.2}
LLAMA = {"hidden_size": 48, "intermediate_size": 64, "num_hidden_layers": 2}
LLAMA |= {"num_attention_heads": 4, "num_key_value_heads": 2}
MODELS = {
    "LlamaForCausalLM": {**LLAMA, "tie_word_embeddings": True},
    "GPT2LMHeadModel": {"n_embd": 32, "n_layer": 2, "n_head": 2},
    "GPTNeoXForCausalLM": {**LLAMA, "num_hidden_layers": 1, "num_attention_heads": 3},
}


def model_of(name, **settings):
    torch.manual_seed(0)
    kind, tokens = getattr(transformers, name), {"bos_token_id": 1, "eos_token_id": None}
    return kind(kind.config_class(**SIZES | MODELS.get(name, {}) | tokens | settings)).eval()


def prompts(*lengths):
    """Padded on the left."""
    ids = torch.randint(
        1, 50, (len(lengths), max(lengths)), generator=torch.Generator().manual_seed(1)
    )
    mask = (torch.arange(max(lengths)) >= max(lengths) - torch.tensor(lengths)[:, None]).long()
    return {"input_ids": ids * mask, "attention_mask": mask}


@cache
def pair(name="LlamaForCausalLM"):
    model = model_of(name)
    return model, cocolab.compile(model, prompts(7), threads=2)


def assert_generates_alike(model, fast, batch, **options):
    options |= {"pad_token_id": 0, "return_dict_in_generate": True, "output_logits": True}
    results = []
    for network in (model, fast):
        torch.manual_seed(0)
        results.append(network.generate(**batch, **options))
    wanted, found = results
    assert torch.equal(found.sequences, wanted.sequences)
    assert_matches(torch.stack(found.logits), torch.stack(wanted.logits))
    return found


@pytest.mark.parametrize("name", MODELS)
def test_a_padded_batch_gives_torchs_logits(name):
    assert_generates_alike(*pair(name), prompts(1, 3, 32, 34, 70), max_new_tokens=19)
    rows = [row for build in pair(name)[1]._variants.decoder().builds for row in build.rows]
    assert not [row for row in rows if row.kernel == "torch"]


@pytest.mark.parametrize(
    "options",
    [
        {"do_sample": True, "top_k": 9, "temperature": 1.5, "num_return_sequences": 2},
        {"num_beams": 3, "repetition_penalty": 1.2},
        {"eos_token_id": list(range(20, 30))},
        {"prompt_lookup_num_tokens": 3},
        {"use_cache": False},
    ],
    ids=lambda options: next(iter(options)),
)
def test_transformers_options(options):
    assert_generates_alike(*pair(), prompts(21), max_new_tokens=30, **options)


def test_a_streamer_gets_each_token():
    class Streamer(list):
        put = list.append

        def end(self):
            self.append(torch.tensor([], dtype=torch.long))

    tokens = pair()[1].generate(**prompts(4), max_new_tokens=5, streamer=(seen := Streamer()))
    assert len(seen) == 7
    assert torch.equal(torch.cat([part.flatten() for part in seen]), tokens[0])


def test_a_returned_cache_continues_a_conversation():
    model, fast = pair()
    first = fast.generate(**prompts(9), max_new_tokens=5, return_dict_in_generate=True)
    ids = torch.cat([first.sequences, prompts(6)["input_ids"]], 1)
    batch = {"input_ids": ids, "attention_mask": torch.ones_like(ids), "max_new_tokens": 8}
    found = fast.generate(**batch, past_key_values=first.past_key_values)
    assert torch.equal(found, model.generate(**batch))


def test_a_cache_outlives_an_error():
    """The first row has taken its tokens when the second is refused."""
    model, fast = pair()
    options = {"max_new_tokens": 3, "pad_token_id": 0, "return_dict_in_generate": True}
    first = fast.generate(**prompts(6, 6), **options)
    ids = torch.cat([first.sequences, prompts(5, 5)["input_ids"]], 1)
    options |= {"attention_mask": torch.ones_like(ids), "output_logits": True}
    wrong = ids.clone()
    wrong[1, -1] = 50
    with pytest.raises(InputError, match="holds 50"):
        fast.generate(wrong, past_key_values=first.past_key_values, **options)
    found = fast.generate(ids, past_key_values=first.past_key_values, **options)
    assert_matches(torch.stack(found.logits), torch.stack(model.generate(ids, **options).logits))


def test_torchs_threads_sleep_meanwhile_and_only_for_the_caller():
    usual, seen = torch.get_num_threads(), []

    def look(_, scores):
        with ThreadPoolExecutor(1) as pool:
            seen.append((torch.get_num_threads(), pool.submit(torch.get_num_threads).result()))
        return scores

    torch.set_num_threads(2)
    try:
        pair()[1].generate(**prompts(3), max_new_tokens=1, logits_processor=[look])
        assert (seen, torch.get_num_threads()) == ([(1, 2)], 2)
    finally:
        torch.set_num_threads(usual)


def test_bfloat16_generates_in_float32_even_without_fast_math():
    model = model_of("Qwen3ForCausalLM", **LLAMA | {"num_hidden_layers": 1}, head_dim=20).bfloat16()
    fast = cocolab.compile(model, prompts(5), fast_math=False)
    assert_generates_alike(model.float(), fast, prompts(3, 45), max_new_tokens=4)


def test_no_length_compiles_anything(monkeypatch):
    fast = pair()[1]
    fast.generate(**prompts(2), max_new_tokens=1)
    monkeypatch.setattr("cocolab.compiler.stages.optimise", None)
    assert fast.generate(**prompts(45), max_new_tokens=45).shape == (1, 90)


def test_each_thread_has_its_own_cache():
    model, fast = pair()
    batches = [prompts(length) for length in (3, 20, 40, 11)]
    with ThreadPoolExecutor(4) as pool:
        found = list(pool.map(lambda batch: fast.generate(**batch, max_new_tokens=25), batches))
    for tokens, batch in zip(found, batches, strict=True):
        assert torch.equal(tokens, model.generate(**batch, max_new_tokens=25))


def test_it_generates_after_save_and_load(tmp_path):
    model, fast = pair()
    fast.save(tmp_path / "net.coco")
    loaded = copy.deepcopy(cocolab.load(tmp_path / "net.coco"))
    assert_generates_alike(model, loaded, prompts(5, 40), max_new_tokens=6)
    assert_matches(loaded(**prompts(9)).logits, model(**prompts(9)).logits)


def test_a_stored_file_still_generates():
    """It holds a tiny GPT-2, and these are the tokens that torch gave."""
    loaded = cocolab.load(Path(__file__).parents[1] / "formats" / "version-3-generating.coco")
    tokens = loaded.generate(torch.tensor([[5, 6, 7]]), max_new_tokens=6)
    assert tokens.tolist() == [[5, 6, 7, 23, 23, 23, 23, 5, 23]]


def test_int8_generates_with_the_logits_that_it_scores_with(tmp_path):
    model, batch = model_of("LlamaForCausalLM", initializer_range=0.05), prompts(36)
    fast = cocolab.compile(model, batch, precision="int8", data=[prompts(*[36] * 16)])
    fast.save(tmp_path / "net.coco")
    options = {"max_new_tokens": 4, "return_dict_in_generate": True, "output_logits": True}
    found = cocolab.load(tmp_path / "net.coco").generate(**batch, **options)
    ids = found.sequences[:, :-1]
    scored = fast(input_ids=ids, attention_mask=torch.ones_like(ids)).logits[0, -4:]
    assert (torch.cat(found.logits) - scored).abs().max() < 0.02 * scored.abs().max()
    for build in fast._variants.decoder().builds:
        assert {row.precision for row in build.rows if row.op == "linear"} == {"int8"}


@pytest.mark.parametrize(
    ("batch", "options", "complaint"),
    [
        (prompts(91), {}, "91 tokens, and this model takes 90"),
        (prompts(89), {"max_new_tokens": 9}, "91 tokens, and this model takes 90"),
        (
            {"input_ids": torch.tensor([[3, 50]])},
            {},
            "holds 50, but the model's tokens are 0 to 49",
        ),
        ({key: x.flip(1) for key, x in prompts(2, 5).items()}, {}, "Pad on the left"),
        (prompts(3), {"output_attentions": True}, "without output_attentions"),
    ],
    ids=["prompt", "continuation", "token", "padding", "attentions"],
)
def test_what_it_cannot_take_is_named(batch, options, complaint):
    with pytest.raises(InputError, match=complaint):
        pair()[1].generate(**batch, **{"max_new_tokens": 2, **options})


def test_an_input_that_the_plans_lack_is_not_ignored():
    with pytest.raises(ValueError, match="token_type_ids"):
        pair("GPT2LMHeadModel")[1].generate(**prompts(3), token_type_ids=torch.ones(1, 3).long())


def test_a_sliding_window_limits_the_length():
    model = model_of("MistralForCausalLM", **LLAMA | {"num_hidden_layers": 1}, sliding_window=40)
    fast = cocolab.compile(model, prompts(5))
    assert_generates_alike(model, fast, prompts(35), max_new_tokens=6)
    with pytest.raises(InputError, match="takes 40 at most"):
        fast.generate(**prompts(35), max_new_tokens=7)


def test_a_model_with_other_attention_is_refused_but_saved(tmp_path, monkeypatch):
    model = model_of("BloomForCausalLM", hidden_size=16, n_layer=1, n_head=2)
    fast = cocolab.compile(model, prompts(5))
    with pytest.raises(InputError, match="BloomForCausalLM cannot generate here"):
        fast.generate(**prompts(5), max_new_tokens=2)
    monkeypatch.setattr(type(model), "get_input_embeddings", None)  # an error of the model's own
    fast.save(tmp_path / "net.coco")
    loaded = cocolab.load(tmp_path / "net.coco")
    assert_matches(loaded(**prompts(5)).logits, model(**prompts(5)).logits)
    with pytest.raises(InputError, match="holds no part for that"):
        loaded.generate(**prompts(5))


def test_only_a_causal_model_generates():
    fast = cocolab.compile(torch.nn.Linear(2, 2).eval(), torch.ones(1, 2))
    with pytest.raises(InputError, match="Only a causal language model"):
        fast.generate(**prompts(3))
