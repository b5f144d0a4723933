"""Models of `transformers` go in as they are. The reference is the model itself, in eager torch."""

import copy
import json
import pickle
import subprocess
import sys

import pytest
import torch
from torch.utils import _pytree as pytree

import cocolab
from cocolab.compiler import coco_file
from cocolab.graph.hugging_face.models import PlainOutput
from cocolab.graph.saving.as_json import decode_value, encode_value

transformers = pytest.importorskip("transformers")

WORDS, POSITIONS = 50, 24
SMALL = {
    "vocab_size": WORDS,
    "hidden_size": 16,
    "num_hidden_layers": 1,
    "num_attention_heads": 2,
    "max_position_embeddings": POSITIONS,
    "initializer_range": 0.3,  # so that attention is far from uniform
}
MODELS = {
    "bert": ("BertForMaskedLM", {"intermediate_size": 32}),
    "distilbert": ("DistilBertModel", {"hidden_dim": 32}),
    "roberta": ("RobertaForSequenceClassification", {"intermediate_size": 32}),
    "gpt2": ("GPT2LMHeadModel", {}),
    "llama": ("LlamaForCausalLM", {"intermediate_size": 32, "num_key_value_heads": 1}),
    "mistral": (
        "MistralForCausalLM",
        {"intermediate_size": 32, "num_key_value_heads": 1, "sliding_window": 4},
    ),
    "t5": ("T5EncoderModel", {"d_kv": 8, "d_ff": 32}),
    "vit": ("ViTModel", {"intermediate_size": 32, "image_size": 8, "patch_size": 4}),
}


def tiny(name):
    torch.manual_seed(0)
    kind = getattr(transformers, MODELS[name][0])
    return kind(kind.config_class(**SMALL, **MODELS[name][1])).eval().requires_grad_(False)


def tokens(batch, length, padded=False):
    ids = torch.randint(3, WORDS, (batch, length), generator=torch.Generator().manual_seed(length))
    mask = torch.ones_like(ids)
    if padded:
        mask[0, length // 2 :] = 0
        mask[1:, :2] = 0
    return {"input_ids": ids, "attention_mask": mask}


def assert_same(answer, expected):
    def opened(output):
        is_cache = lambda value: isinstance(value, transformers.Cache)  # noqa: E731
        return pytree.tree_map(
            lambda value: [layer[:2] for layer in value] if is_cache(value) else value,
            dict(output),
            is_leaf=is_cache,
        )

    assert type(answer) is type(expected)
    torch.testing.assert_close(opened(answer), opened(expected), atol=1e-4, rtol=1e-4)


def cache_in(output):
    """Its name depends on the version."""
    return next((k, v) for k, v in output.items() if isinstance(v, transformers.Cache))


@pytest.fixture(scope="module")
def gpt2(tmp_path_factory):
    model, path = tiny("gpt2"), tmp_path_factory.mktemp("gpt2") / "model.coco"
    fast = cocolab.compile(model, tokens(1, 6), threads=1)
    fast.save(path)
    return model, fast, path


@pytest.fixture(scope="module")
def bert():
    model, example = tiny("bert"), transformers.BatchEncoding(tokens(2, 6))
    return model, cocolab.compile(model, example, threads=1)


@pytest.mark.parametrize("name", ["distilbert", "roberta", "llama", "t5"])
def test_one_trace_takes_any_mask_and_length(name, exports):
    model = tiny(name)
    fast = cocolab.compile(model, tokens(1, 6) | {"output_hidden_states": True}, threads=1)
    batch = tokens(3, 9, padded=True) | {"output_hidden_states": True}
    assert_same(fast(**batch), model(**batch))
    assert len(exports) == 1
    with pytest.raises(cocolab.Error, match="True in the example"):
        fast(**batch | {"output_hidden_states": False})
    if name == "roberta":  # its positions start at 2, and depend on the tokens
        with pytest.raises(cocolab.Error, match=f"rows 0 to {POSITIONS - 1}"):
            fast(**batch | tokens(1, POSITIONS - 1))


@pytest.mark.parametrize("name", ["bert", "roberta", "llama"])
def test_masks_and_positions_need_no_torch(name, monkeypatch):
    model, batch = tiny(name), tokens(2, 9, padded=True)
    mask = batch["attention_mask"]
    batch["input_ids"] = batch["input_ids"].where(mask > 0, 1)  # RoBERTa's padding
    extras = {"bert": {"token_type_ids": 1 - mask}, "llama": {"position_ids": mask.cumsum(1)}}
    batch |= extras.get(name, {})
    fast = cocolab.compile(model, {key: x.flip(0) for key, x in batch.items()}, threads=1)
    assert "torch" not in set(fast.explain().kernel)
    monkeypatch.setattr(cocolab.Graph, "__call__", lambda *_, **__: pytest.fail("torch ran it"))
    assert_same(fast(**batch), model(**batch))


def test_pictures():
    model, pictures = tiny("vit"), torch.randn(2, 3, 8, 8)
    fast = cocolab.compile(model, {"pixel_values": torch.zeros_like(pictures)}, threads=1)
    assert_same(fast(pixel_values=pictures), model(pictures))


def test_ways_to_call(bert):
    model, fast = bert
    batch = tokens(2, 6, padded=True)
    ids, mask = batch.values()
    assert_same(fast(**transformers.BatchEncoding(batch)), model(**batch))
    assert_same(fast(ids, attention_mask=mask), model(**batch))
    arrays = fast(ids.numpy(), mask.numpy())
    torch.testing.assert_close(torch.from_numpy(arrays.logits), fast(**batch).logits)
    with pytest.raises(cocolab.Error, match="attention_mask"):
        fast(input_ids=ids)


def test_simplify_and_flops():
    model, batch = tiny("gpt2"), tokens(2, 6, padded=True)
    graph = cocolab.simplify(model, tokens(2, 6))
    assert_same(graph(**batch), model(**batch))
    assert sum(tensor.shape == (WORDS, 16) for tensor in graph.constants.values()) == 1
    weights, attention = 16 * (48 + 16 + 64 + 64 + WORDS), 2 * 6 * 16
    assert cocolab.flops(model, batch) == 2 * 12 * (weights + attention)


@pytest.mark.parametrize("name", ["gpt2", "mistral"])
def test_the_model_goes_on_from_the_cache(name, gpt2):
    model = tiny(name)
    fast = gpt2[1] if name == "gpt2" else cocolab.compile(model, tokens(1, 5), threads=1)
    ids = tokens(1, 8)["input_ids"]
    key, cache = cache_in(fast(input_ids=ids[:, :6], attention_mask=torch.ones_like(ids[:, :6])))
    cache = pickle.loads(pickle.dumps(copy.deepcopy(cache)))
    rest = model(ids[:, 6:], **{key: cache}).logits
    torch.testing.assert_close(rest, model(ids).logits[:, 6:], atol=1e-4, rtol=1e-4)


def test_a_cache_is_refused_as_an_input(gpt2):
    model, fast, _ = gpt2
    for source in (model, fast):
        batch = tokens(1, 6) | {"past_key_values": cache_in(source(**tokens(1, 6)))[1]}
        with pytest.raises(cocolab.Error, match="cannot be an input"):
            fast(**batch)
        with pytest.raises(cocolab.Error, match="cannot be an input"):
            cocolab.compile(model, batch)


def test_a_file_takes_every_length(gpt2, exports):
    model, _, path = gpt2
    loaded = cocolab.load(path, threads=1)
    for batch in (tokens(1, 1), tokens(2, POSITIONS, padded=True)):
        assert_same(loaded(**batch), model(**batch))
    assert not exports


def test_all_traces_share_their_weights(bert, gpt2):
    model, fast = bert
    assert_same(fast(**tokens(2, 1)), model(**tokens(2, 1)))
    for traces in (fast._variants.traces, coco_file.read(gpt2[2]).traces):
        assert len(traces) > 1
        for name, tensor in traces[0].constants.items():
            assert {t.constants.get(name, tensor).data_ptr() for t in traces} == {tensor.data_ptr()}
        tables = [t for t in traces[0].constants.values() if t.shape == (WORDS, 16)]
        assert len(tables) == 1


def test_too_long_or_out_of_range(bert, gpt2):
    with pytest.raises(cocolab.Error, match=f"at most {POSITIONS} steps or tokens, not 30"):
        bert[1](**tokens(2, 30))
    with pytest.raises(cocolab.Error, match=f"rows 0 to {POSITIONS - 1}"):
        gpt2[1](**tokens(1, POSITIONS + 1))
    for wrong in (WORDS, -1):
        batch = tokens(1, 6)
        batch["input_ids"][0, 2] = wrong
        with pytest.raises(cocolab.Error, match=f"rows 0 to {WORDS - 1}"):
            gpt2[1](**batch)


def test_a_file_cannot_have_a_module_imported():
    written = {"output": ["wave", "Wave_read", ["logits", "loss"], {"dict": [["logits", 3]]}]}
    sys.modules.pop("wave", None)
    output = decode_value(written)
    assert type(output) is PlainOutput and "wave" not in sys.modules
    assert (output.logits, output[0], output["logits"], output.loss) == (3, 3, 3, None)
    assert json.loads(json.dumps(encode_value(output))) == written


def test_without_transformers(gpt2):
    model, _, path = gpt2
    script = f"""
import sys, torch, cocolab
assert "transformers" not in sys.modules
sys.modules["transformers"] = None
ids = torch.tensor({tokens(1, 6)["input_ids"].tolist()})
output = cocolab.load({str(path)!r}, threads=1)(input_ids=ids, attention_mask=torch.ones_like(ids))
assert output[1][0][0].shape == (1, 2, 6, 8)
print(output.logits.tolist())
"""
    printed = subprocess.run([sys.executable, "-c", script], capture_output=True, text=True)
    assert not printed.returncode, printed.stderr
    logits = torch.tensor(json.loads(printed.stdout))
    torch.testing.assert_close(logits, model(**tokens(1, 6)).logits, atol=1e-4, rtol=1e-4)
