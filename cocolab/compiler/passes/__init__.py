"""The passes that rewrite a graph before it is lowered. `stages.py` puts them in order."""
