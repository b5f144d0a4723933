"""Writes recurrent layers, transformers and 1-D convolutions as operators with kernels."""

from cocolab.compiler.passes.legalise.sequences.crops import without_unread_tokens
from cocolab.compiler.passes.legalise.sequences.recurrent import without_recurrent_calls
from cocolab.compiler.passes.legalise.sequences.signals import signals_as_pictures
from cocolab.compiler.passes.legalise.sequences.tokens import tokens_as_pictures

__all__ = [
    "signals_as_pictures",
    "tokens_as_pictures",
    "without_recurrent_calls",
    "without_unread_tokens",
]
