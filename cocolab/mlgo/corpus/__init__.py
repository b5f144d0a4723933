"""The code that policies are trained and judged on."""

from cocolab.mlgo.corpus.build import build_corpus
from cocolab.mlgo.corpus.load import load_corpus
from cocolab.mlgo.corpus.source_files import unit_from_file
from cocolab.mlgo.corpus.unit import Unit

__all__ = ["Unit", "build_corpus", "load_corpus", "unit_from_file"]
