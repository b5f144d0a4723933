"""The papers' results, measured again."""
