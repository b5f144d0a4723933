"""Weights in compressed forms, counted in true bytes."""

from cocolab.storage.arrays import Dense, Storage
from cocolab.storage.bcrc import Bcrc
from cocolab.storage.fkw import Fkw
from cocolab.storage.rows import Blocks, Csr

__all__ = ["Bcrc", "Blocks", "Csr", "Dense", "Fkw", "Storage"]
