"""Weights in compressed forms, counted in true bytes."""

from cocolab.storage.arrays import Dense, Storage
from cocolab.storage.fkw import Fkw
from cocolab.storage.rows import Blocks, Csr

__all__ = ["Blocks", "Csr", "Dense", "Fkw", "Storage"]
