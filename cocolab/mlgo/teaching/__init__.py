"""LLVM's two problems as games, with all that a player is shown. Start reading at `games.py`."""
