"""A compiled network as files that a C compiler links, with no need of Python."""

from cocolab.compiler.export.folder import export, require_room
from cocolab.compiler.export.machines import Machine

__all__ = ["Machine", "export", "require_room"]
