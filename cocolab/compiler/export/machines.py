"""The processors and systems that a network can be exported for."""

from dataclasses import dataclass, replace

from cocolab.compiler.flags import Flags
from cocolab.errors import InputError
from cocolab.kernels.targets import DOT_TARGETS, Target, target_named
from cocolab.support.options import suggest

SYSTEMS = {"linux": "unknown-linux-gnu", "android": "unknown-linux-android"}
FAMILIES = {"avx2": "x86_64", "avx512": "x86_64", "neon": "aarch64"}
TARGETS = ("host", *FAMILIES, *DOT_TARGETS)


@dataclass(frozen=True)
class Machine:
    asked: str  # the value of the flag `target`
    name: str  # never "host"
    system: str

    @classmethod
    def of(cls, target: str | None, system: str, flags: Flags) -> "Machine":
        """Check a target and a system.

        With no `target`, the network's own, unless the system has no such processors.
        """
        if not isinstance(system, str) or system not in SYSTEMS:
            raise InputError(f"system={system!r} is not available. {suggest(system, SYSTEMS)}")
        if target is None:
            is_foreign = system == "android" and not flags.target.startswith("neon")
            target = "neon" if is_foreign else flags.target
        if target == "opencl":
            raise InputError(
                "target='opencl' cannot be exported, as its kernels are started from Python. "
                "Export for the processor, with target='neon' for a phone or 'avx2' for a PC."
            )
        if target not in TARGETS:
            raise InputError(f"target={target!r} is not available. {suggest(target, TARGETS)}")
        if system == "android" and not target.startswith("neon"):
            raise InputError(f"system='android' takes target='neon' or 'neon-dot', not {target!r}.")
        return cls(target, _like_the_host(flags.precision) if target == "host" else target, system)

    @property
    def family(self) -> str:
        return FAMILIES[self.name.partition("-")[0]]

    @property
    def features(self) -> list[str]:
        """What the processor must have."""
        return [
            feature.removeprefix("+") for feature in target_named(self.name).features.split(",")
        ]

    @property
    def target(self) -> Target:
        """The target, with the system's triple.

        Android keeps its shadow call stack in x18. From the triple, LLVM knows to leave it.
        """
        return replace(target_named(self.name), triple=f"{self.family}-{SYSTEMS[self.system]}")

    @property
    def compiler(self) -> str:
        """The usual C compiler for it, on a PC."""
        if self.system == "android":
            return "aarch64-linux-android21-clang"
        return "aarch64-linux-gnu-gcc" if self.family == "aarch64" else "cc"

    def __str__(self) -> str:
        family = {"x86_64": "x86-64", "aarch64": "64-bit ARM"}[self.family]
        return f"{self.system.title()} on {family} ({self.name})"


def _like_the_host(precision: str) -> str:
    """The named target that is most like this machine.

    A named target has few features, and the exported code can check for each of them.
    """
    host = target_named("host")
    if host.name not in FAMILIES:
        raise InputError("This machine has neither AVX2 nor NEON. Name the target to export for.")
    variants = (name for name, (unit, _) in DOT_TARGETS.items() if unit == host.name)
    with_its_dot = [name for name in variants if target_named(name).dot == host.dot]
    return with_its_dot[0] if precision == "int8" and with_its_dot else host.name
