"""Joins each chain of operators that only move elements into one `move`."""

from cocolab.compiler.passes.moves.joining import join_moves

__all__ = ["join_moves"]
