"""Tiny language models, and a text for them."""

import pytest
import torch
from torch import nn

from cocolab.zoo import TokenWindows

WORDS = "the cat sat on a mat and saw one dog run far".split()  # noqa: SIM905


def prose(count, seed=0):
    chosen = torch.randint(len(WORDS), (count,), generator=torch.Generator().manual_seed(seed))
    return " ".join(WORDS[number] for number in chosen)


def word_ids(text):
    return [WORDS.index(word) for word in text.split()]


def windows(count, length=8, seed=0):
    """(inputs, next tokens)"""
    pair = TokenWindows(word_ids, length)(prose(count * length + 1, seed))
    return tuple(map(torch.tensor, pair))


def save_gpt2(folder):
    """With a tokenizer that numbers the words as `word_ids` does."""
    transformers = pytest.importorskip("transformers")
    import tokenizers

    torch.manual_seed(0)
    sizes = {"n_embd": 16, "n_layer": 1, "n_head": 2, "n_positions": 16, "vocab_size": len(WORDS)}
    settings = transformers.GPT2Config(**sizes, initializer_range=0.3)
    transformers.GPT2LMHeadModel(settings).save_pretrained(folder)
    vocabulary = {word: number for number, word in enumerate(WORDS)}
    words = tokenizers.Tokenizer(tokenizers.models.WordLevel(vocabulary, unk_token="a"))
    words.pre_tokenizer = tokenizers.pre_tokenizers.Whitespace()
    transformers.PreTrainedTokenizerFast(tokenizer_object=words).save_pretrained(folder)
    return folder


class Recurrent(nn.Module):
    """As people write one: it gives its state beside the logits."""

    def __init__(self):
        super().__init__()
        self.embed, self.gru = nn.Embedding(len(WORDS), 8), nn.GRU(8, 16, batch_first=True)
        self.head = nn.Linear(16, len(WORDS))
        self.eval()

    def forward(self, ids):
        states, last = self.gru(self.embed(ids))
        return self.head(states), last
