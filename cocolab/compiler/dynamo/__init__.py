"""cocolab as a backend of `torch.compile`, whose front end is called Dynamo."""

from cocolab.compiler.dynamo.entry import backend

__all__ = ["backend"]
