"""Races language models as they generate text."""
