"""Text, the models of transformers, and perplexity."""

import hashlib
import json
import math
import shutil
import sys

import pytest
import torch
from safetensors.torch import load_file, save_file

import cocolab
from cocolab.data_defaults import for_network
from cocolab.errors import Error, FormatError, InputError
from cocolab.zoo import TokenWindows, describe, preprocessing_for
from cocolab.zoo.data import text
from tests.language import WORDS, Recurrent, prose, save_gpt2, windows, word_ids

BYTES = TokenWindows(lambda words: list(words.encode()), 4)


@pytest.fixture(scope="module")
def saved(tmp_path_factory):
    return save_gpt2(tmp_path_factory.mktemp("tiny-gpt2"))


@pytest.fixture
def folder(saved, tmp_path):
    return shutil.copytree(saved, tmp_path / "copy")


def spelled(data):
    return [tuple(bytes(part.tolist()).decode() for part in pair) for pair in data]


def test_windows_are_labelled_with_what_follows(tmp_path):
    (tmp_path / "mine.txt").write_bytes(b"\xef\xbb\xbfabc\r\nde\rghijk")
    data = cocolab.load_dataset(tmp_path / "mine.txt", transform=BYTES)
    assert spelled(data) == [("abc\n", "bc\nd"), ("de\ng", "e\ngh")]


@pytest.mark.parametrize(
    ("content", "transform", "message"),
    [
        (b"abcd", BYTES, "has 4 tokens, and one window needs 5"),
        (b"", BYTES, "has 0 tokens"),
        (b"a b c d", str.split, "TokenWindows"),
        (b"a b c d", TokenWindows(str.split, 2), "whole numbers"),
    ],
)
def test_unusable_text_is_explained(tmp_path, content, transform, message):
    (tmp_path / "mine.txt").write_bytes(content)
    with pytest.raises(Error, match=message):
        cocolab.load_dataset(tmp_path / "mine.txt", transform=transform)


def test_named_texts_are_fetched_checked_and_split(official_site, server, monkeypatch):
    served = {"ptb.train.txt": "train", "ptb.valid.txt": "valid", "ptb.test.txt": "tests"}
    served["tinyshakespeare.txt"] = "x" * 45 + "final"
    for number, (name, content) in enumerate(served.items()):
        (official_site / str(number)).write_text(content)
        address = f"{server.address}/{official_site.name}/{number}"
        checksum = hashlib.sha256(content.encode()).hexdigest()
        monkeypatch.setitem(text.FILES, name, (address, checksum))

    def read(name, split):
        return "".join(x for x, _ in spelled(cocolab.load_dataset(name, split, transform=BYTES)))

    assert (read("ptb", "train"), read("ptb", "val")) == ("trai", "vali")
    assert read("tinyshakespeare", "test") == "fina"
    assert read("tinyshakespeare", "train") == "x" * 44
    (official_site / "2").write_text("tampered")
    with pytest.raises(FormatError, match="checksum"):
        read("ptb", "test")


def test_the_checksums_are_those_of_the_real_texts(real_data):
    folder = real_data("text")
    for name in ("ptb.valid.txt", "ptb.test.txt", "tinyshakespeare.txt"):
        assert hashlib.sha256((folder / name).read_bytes()).hexdigest() == text.FILES[name][1]


def test_a_folder_gives_its_own_class_and_tokenizer(saved, tmp_path):
    model = cocolab.load_model(saved)
    assert (type(model).__name__, model.training) == ("GPT2LMHeadModel", False)
    assert model.lm_head.weight is model.transformer.wte.weight
    assert describe(model).title == saved.name
    (path := tmp_path / "mine.txt").write_text(prose(40))
    data = cocolab.load_dataset(path, transform=preprocessing_for(model, path))
    assert [x.tolist() for x, _ in data] == [word_ids(prose(40))[n : n + 16] for n in (0, 16)]
    with pytest.raises(InputError, match="tokenizer of Recurrent is not known"):
        preprocessing_for(Recurrent(), path)


def test_text_with_no_tokenizer_takes_the_networks_own(saved, tmp_path):
    (path := tmp_path / "mine.txt").write_text(prose(40), "utf-16")
    data = cocolab.load_dataset(path)
    assert for_network(data, cocolab.load_model(saved))[0][0].tolist() == word_ids(prose(40))[:16]
    with pytest.raises(InputError, match="tokenizer of Recurrent is not known"):
        for_network(data, Recurrent())
    with pytest.raises(InputError, match="no tokenizer yet"):
        len(data)


def test_perplexity_is_that_of_transformers_own_loss(saved):
    model, (ids, following) = cocolab.load_model(saved), windows(37)
    longer = torch.cat([ids, following[:, -1:]], 1)
    padded = ids.clone()
    padded[32:, 2:] = -100  # so that a mean over batches would be far off
    last = ids.masked_fill(torch.arange(8) < 7, -100)
    for data, (x, labels) in [
        ((ids, following), (longer, longer)),
        (ids, (ids, ids)),
        ((ids, padded), (ids, padded)),
        ((ids, last), (ids, last)),
    ]:
        wanted = math.exp(model(x, labels=labels).loss.item())
        assert cocolab.evaluate(model, data) == pytest.approx(wanted, rel=1e-5)


def test_guessing_has_the_perplexity_of_the_vocabulary_and_few_logits_are_held():
    sizes = []

    def guess(ids):
        sizes.append(len(ids))
        return torch.zeros(*ids.shape, len(WORDS))

    assert cocolab.evaluate(guess, windows(9, 128)) == pytest.approx(len(WORDS))
    assert sizes == [4, 4, 1]
    with pytest.raises(InputError, match="ids up to 11"):
        cocolab.evaluate(lambda ids: guess(ids)[..., :5], windows(9))


def test_probabilities_are_not_taken_for_logits():
    chances = torch.tensor([0.5, 0.25, 0.25, 0])
    data = torch.tensor([[1, 0, 2]]), torch.tensor([[0, 2, 0]])
    found = cocolab.evaluate(lambda ids: chances.expand(*ids.shape, 4), data)
    assert found == pytest.approx((2 * 4 * 2) ** (1 / 3))


def test_an_encoder_has_no_perplexity():
    transformers = pytest.importorskip("transformers")
    sizes = {"hidden_size": 12, "num_hidden_layers": 1, "intermediate_size": 8, "vocab_size": 12}
    model = transformers.BertForMaskedLM(transformers.BertConfig(**sizes)).eval()
    with pytest.raises(InputError, match="does not predict the next token"):
        cocolab.evaluate(model, windows(2))


@pytest.mark.parametrize(
    ("changes", "message"),
    [({"n_layer": 1}, r"holds transformer\.h\.1\."), ({"architectures": ["Own"]}, "not define")],
)
def test_a_configuration_of_another_network_is_refused(folder, changes, message):
    second_layer = {"transformer.h.1.ln_1.weight": torch.ones(16)}
    save_file(load_file(folder / "model.safetensors") | second_layer, folder / "model.safetensors")
    settings = json.loads((folder / "config.json").read_text())
    (folder / "config.json").write_text(json.dumps(settings | changes))
    with pytest.raises(Error, match=message):
        cocolab.load_model(folder)


def test_pickled_and_missing_weights_are_refused(folder):
    weights = folder / "model.safetensors"
    state = {key: value.clone() for key, value in load_file(weights).items()}  # or it is mapped
    save_file({key: value for key, value in state.items() if "ln_f" not in key}, weights)
    with pytest.raises(FormatError, match=r"lacks 2 weight.*ln_f"):
        cocolab.load_model(folder)
    weights.unlink()
    torch.save(state, folder / "pytorch_model.bin")
    with pytest.raises(Error, match="pickled weights are not read"):
        cocolab.load_model(folder)


@pytest.mark.parametrize(
    "changes",
    [
        {"model_type": "own", "auto_map": {"AutoConfig": "own.Settings"}},
        {"transformers_weights": "adapter_model.bin"},
    ],
)
def test_a_networks_own_code_is_not_run(folder, changes):
    (folder / "own.py").write_text(f"open({str(folder / 'ran')!r}, 'w')")
    settings = json.loads((folder / "config.json").read_text())
    (folder / "config.json").write_text(json.dumps(settings | changes))
    with pytest.raises(Error, match=r"runs no code|could run code"):
        cocolab.load_model(folder)
    assert not (folder / "ran").exists()


def test_a_missing_tokenizer_or_library_is_named(folder, monkeypatch):
    for file in folder.glob("tokenizer*"):
        file.unlink()
    with pytest.raises(Error, match="tokenizer"):
        TokenWindows(str(folder))(prose(200))
    monkeypatch.setitem(sys.modules, "transformers", None)
    with pytest.raises(Error, match="`transformers` extra"):
        cocolab.load_model(folder)


def test_distilgpt2_reads_the_treebank(real_data):
    real_data("text")
    pytest.importorskip("transformers")
    try:
        model = cocolab.load_model("distilbert/distilgpt2")
    except Error as error:
        if "Cannot fetch" not in str(error):
            raise
        pytest.skip(f"needs the Hugging Face hub: {error}")
    first = for_network(cocolab.load_dataset("ptb"), model)[0]
    assert 20 < cocolab.evaluate(model, [first]) < 400


def test_a_loaded_network_keeps_its_weights_when_their_file_is_written_over(folder):
    model = cocolab.load_model(folder)
    before = {key: value.clone() for key, value in model.state_dict().items()}
    weights = folder / "model.safetensors"
    with weights.open("r+b") as file:
        file.write(bytes(weights.stat().st_size))
    torch.testing.assert_close(dict(model.state_dict()), before, rtol=0, atol=0)
