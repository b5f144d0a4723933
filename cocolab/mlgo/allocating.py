"""An eviction policy as the register allocator of cocolab's own kernels."""

import os
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

from cocolab.errors import Error, FileError, InputError
from cocolab.kernels.jit.machine_code import AllocatorError
from cocolab.kernels.targets import Target
from cocolab.mlgo.corpus import Unit
from cocolab.mlgo.episodes import EVICTION, play
from cocolab.mlgo.llvm.channel import require_fifos
from cocolab.mlgo.policy import Policy, digest_of, policy_for


@dataclass(frozen=True)
class PolicyAllocator:
    """A policy as a register allocator. Two are equal if their policies are.

    Two are equal if their policies are, whatever the source.
    """

    digest: str
    source: str | None = field(compare=False, repr=False)  # "learned", a path, or no file at all
    policy: Policy = field(compare=False, repr=False)

    def __str__(self) -> str:
        return self.source or f"policy-{self.digest[:8]}"

    def object_code(self, module: str, target: Target, **options: str) -> bytes:
        return self._compiled(module, target, options)

    def assembly(self, module: str, target: Target) -> str:
        return self._compiled(module, target, {}, assembly=True).decode()

    def _compiled(self, module: str, target: Target, options: dict[str, str], **more: Any) -> bytes:
        try:
            return compiled_in_child(module, target, self.policy, options, **more)
        except (Error, OSError) as error:
            raise AllocatorError(
                f"eviction={str(self)!r} failed. {error}\n"
                "The default, eviction='llvm', needs no FIFO and no child process."
            ) from error


def compiled_in_child(
    module: str, target: Target, policy: Policy | None, options: dict[str, str], **more: Any
) -> bytes:
    """The object code of a module, with the policy deciding its evictions.

    With no policy, byte for byte what `target.machine(**options)` makes in this process.
    """
    unit = Unit("kernels", "a kernel", "kernel", module.encode(), optimised=True)
    machine = target.machine_settings | options
    settings = {"triple": target.triple, "machine": machine, **more}
    return play(EVICTION, unit, policy, logged=False, **settings).object_code


def allocator_for(given: Any) -> PolicyAllocator:
    """The allocator for "learned", a path or a `Policy`. A file is read now, and never again."""
    if isinstance(given, PolicyAllocator):
        return given
    if not isinstance(given, str | os.PathLike | Policy):
        raise InputError(
            "eviction must be 'llvm', 'learned', an mlgo.Policy or the path of one, "
            f"not {given!r:.60}."
        )
    source = None if isinstance(given, Policy) else os.fsdecode(given)
    refusal = f"eviction={given if source is None else source!r:.200} cannot be used."
    try:
        require_fifos()
        is_from_home = source is not None and source.startswith("~/")
        policy = policy_for(EVICTION, Path(str(source)).expanduser() if is_from_home else given)
    except (Error, OSError) as error:
        kind = type(error) if isinstance(error, Error) else FileError
        raise kind(f"{refusal} {error}") from error
    assert policy is not None, "LLVM's own heuristic needs no allocator"
    return PolicyAllocator(digest_of(policy), source, policy)
