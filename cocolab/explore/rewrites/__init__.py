"""Simplification, replayed and measured: what the rewrite explorer and `cocolab simplify` show."""
