"""The models of `transformers` go in as they are."""

import pytest
import torch
from torch.utils.data import DataLoader

import cocolab
from cocolab import Recipe, prune

transformers = pytest.importorskip("transformers")
pytestmark = pytest.mark.filterwarnings("ignore:The recipe reaches only", "error:.*by magnitude")

HALF, WORDS = Recipe(pointwise=2), 12
SIZES = {"hidden_size": 32, "num_hidden_layers": 2, "num_attention_heads": 2, "vocab_size": WORDS}


def gpt2():
    settings = transformers.GPT2Config(**SIZES, initializer_range=0.1)
    return transformers.GPT2LMHeadModel(settings).eval()


def bert(kind="BertModel", **options):
    settings = transformers.BertConfig(**SIZES, intermediate_size=48, initializer_range=0.1)
    return getattr(transformers, kind)(settings, **options).eval()


def llama():
    return transformers.LlamaModel(transformers.LlamaConfig(**SIZES, intermediate_size=48)).eval()


def text(count):
    mask = torch.arange(8) < torch.randint(3, 9, (count, 1))
    ids = torch.randint(WORDS, (count, 8))
    return transformers.BatchEncoding({"input_ids": ids, "attention_mask": mask.long()})


def dense_layers(model):
    """An embedding's row for padding is zero from the start."""
    return [key for key, mask in cocolab.masks(model).items() if mask[1:].all()]


@pytest.mark.parametrize("scheme", ["pattern", "column-row", "filter"])
def test_gpt2s_layers_are_pruned_as_linear_ones_are(scheme):
    model = gpt2()
    pruned = prune(model, HALF, scheme=scheme)
    assert dense_layers(pruned) == ["lm_head.weight"]
    assert pruned.lm_head.weight is pruned.transformer.wte.weight
    linear = torch.nn.Linear(32, 96).eval()
    linear.weight.data = model.transformer.h[0].attn.c_attn.weight.T.contiguous()
    linear = prune(linear, Recipe(layers={"weight": {"pointwise": 2}}), scheme=scheme)
    assert torch.equal(pruned.transformer.h[0].attn.c_attn.weight.T, linear.weight)


@pytest.mark.parametrize(
    ("make", "spared"),
    [
        (bert, []),
        (lambda: bert(add_pooling_layer=False), []),
        (llama, []),
        (lambda: bert("BertForSequenceClassification"), ["classifier.weight"]),
        (lambda: bert("BertForMaskedLM"), ["cls.predictions.decoder.weight"]),
    ],
)
def test_only_a_true_head_is_spared(make, spared):
    for example in (None, text(2)):
        assert dense_layers(prune(make(), HALF, example=example)) == spared


@pytest.mark.parametrize("make", [gpt2, bert, llama])
@torch.no_grad()
def test_calibration_beats_magnitude_on_unseen_text(make):
    model, unseen = make(), text(64)
    real = unseen["attention_mask"].bool()
    networks = prune(model, HALF, data=text(128)), prune(model, HALF)
    calibrated, plain = ((x(**unseen)[0] - model(**unseen)[0])[real].norm() for x in networks)
    assert cocolab.sparsity(networks[0]) == cocolab.sparsity(networks[1])
    assert calibrated < 0.7 * plain


@pytest.mark.parametrize("make", [gpt2, bert])
def test_neither_the_padding_nor_the_form_of_the_data_counts(make):
    model, data = make(), text(16)
    ids, mask = data["input_ids"], data["attention_mask"]
    other = torch.where(mask == 1, ids, 0)
    samples = [{"input_ids": x, "attention_mask": m} for x, m in zip(other, mask, strict=True)]
    wanted = prune(model, HALF, data=data).state_dict()
    for form in (samples, DataLoader(samples, 5), ({**data}, ids[:, 0]), {**data, "labels": ids}):
        torch.testing.assert_close(prune(model, HALF, data=form).state_dict(), wanted)


def test_calibration_computes_the_logits_of_few_samples():
    model, counted = gpt2(), []
    model.lm_head.register_forward_hook(lambda _, given, logits: counted.append(len(logits)))
    prune(model, HALF, data=text(128)["input_ids"])
    assert sum(counted) < 32


def test_a_global_allocation_measures_on_text(recwarn):
    model, data = gpt2(), text(48)
    pruned = prune(model, Recipe(pointwise=2, allocation="global"), data=data, method="magnitude")
    assert cocolab.sparsity(pruned) == pytest.approx(cocolab.sparsity(prune(model, HALF)), abs=0.02)
    assert len({float(mask.float().mean()) for mask in cocolab.masks(pruned).values()}) > 3
    assert not recwarn


def test_training_uses_the_networks_own_loss_and_resumes(tmp_path):
    counting = (torch.arange(8) + torch.arange(32)[:, None]) % WORDS
    model, data = gpt2(), {"input_ids": counting, "labels": counting}
    settings = {"epochs": 24, "bfloat16": False, "checkpoint": tmp_path / "run"}
    pruned, again = (prune(model, HALF, data=data, method="admm", **settings) for _ in range(2))
    assert torch.equal(pruned(counting).logits.argmax(2), (counting + 1) % WORDS)
    assert pruned.lm_head.weight is pruned.transformer.wte.weight
    assert dense_layers(pruned) == ["lm_head.weight"]
    torch.testing.assert_close(pruned.state_dict(), again.state_dict(), rtol=0, atol=0)


def test_training_distils_an_encoder():
    pruned = prune(bert(), HALF, data=text(8), method="admm", bfloat16=False)
    assert cocolab.sparsity(pruned) == 0.5


def test_a_loop_of_ones_own():
    model, data = gpt2(), text(4)
    admm, optimiser = cocolab.Admm(model, HALF, example=data), torch.optim.Adam(model.parameters())

    def step():
        (model(**data, labels=data["input_ids"]).loss + admm.penalty()).backward()
        optimiser.step()

    step()
    admm.update()
    admm.finish()
    before = cocolab.masks(model)
    with cocolab.hold_zeros(model, optimiser):
        step()
    torch.testing.assert_close(cocolab.masks(model), before)
    mask = before["transformer.h.1.mlp.c_fc.weight"]
    assert mask.float().mean() == 0.5
    assert torch.equal(mask, mask[:, ::4].repeat_interleave(4, dim=1))


@pytest.mark.parametrize(
    ("data", "message"),
    [
        ({"input_ids": [[1, 2]], "attention_mask": [[1, 1]] * 2}, "number of samples"),
        ({"input_ids": ["words"]}, "'input_ids' must be a tensor"),
        ({"input_ids": [[WORDS]]}, "cannot run"),
        ({"input_ids": [[1], [WORDS]]}, "cannot run"),
        ([{"input_ids": [1]}, {"ids": [1]}], "keywords"),
        ({}, "not dict"),
    ],
)
def test_bad_data(data, message):
    with pytest.raises(cocolab.Error, match=message):
        prune(gpt2(), HALF, data=data)
