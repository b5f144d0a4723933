"""The compiler's flags."""

from collections.abc import Mapping
from dataclasses import dataclass, field, fields, replace
from typing import Any

import numpy as np

from cocolab.errors import InputError
from cocolab.kernels.jit.machine_code import Allocator
from cocolab.kernels.targets import DOT_TARGETS, TARGET_NAMES, Target, target_named
from cocolab.storage.choice import FORMATS
from cocolab.support.cores import usable_cores
from cocolab.support.options import Selection, refuse_unknown, suggest, whole_number

MOST_THREADS, LONGEST_TUNING = 1024, 1_000_000
_CHOICES = {
    "storage": ("auto", *FORMATS),
    "target": (*TARGET_NAMES, *DOT_TARGETS, "opencl"),
    "precision": ("float32", "int8", "float16"),
}
SWITCHES = ("reorder", "reuse_loads", "vectorize", "fuse", "simplify", "fast_math")
# The tuning keys of version 1 hold these by position.
_UNNAMED_IN_KEYS = ("storage", "fast_math", "reorder", "reuse_loads", "vectorize")
_KERNELS = ("layer", "network", "device")
ONLY_FOR_THE_CPU = (
    "This works on the CPU's kernels, and target='opencl' has none. Use target='host'."
)


@dataclass(frozen=True, kw_only=True)
class Flags:
    threads: int = field(default_factory=usable_cores)
    storage: str = field(default="auto", metadata={"tunes": ("network",)})
    reorder: bool = field(default=True, metadata={"tunes": _KERNELS})
    reuse_loads: bool = field(default=True, metadata={"tunes": _KERNELS})
    vectorize: bool = field(default=True, metadata={"tunes": ("device",)})
    fuse: bool = True
    simplify: bool = True
    fast_math: bool = field(default=True, metadata={"tunes": ("network",)})
    tune: float = 0
    precision: str = "float32"
    target: str = "host"
    eviction: str | Allocator = "llvm"  # `of` reads the policy that a name or a path stands for

    @classmethod
    def of(cls, given: Mapping[str, Any]) -> "Flags":
        refuse_unknown(given, [flag.name for flag in fields(cls)], "flag")
        plain = {name: v.item() if isinstance(v, np.generic) else v for name, v in given.items()}
        if plain.get("threads", 1) is None:
            del plain["threads"]
        plain["eviction"] = _allocator_for(plain.get("eviction", "llvm")) or "llvm"
        return cls(**plain)

    @property
    def by_name(self) -> dict[str, Any]:
        """The flags as `of` takes them."""
        return {flag.name: getattr(self, flag.name) for flag in fields(Flags)}

    @property
    def as_written(self) -> "Flags":
        """As a row of results has them, with only the name of a policy."""
        return replace(self, eviction=str(self.eviction))

    @property
    def key(self) -> str:
        """For stored results. A policy counts by its contents, and a new flag changes no key."""
        usual = {flag.name: flag.default for flag in fields(Flags)}
        values = self.by_name | {"eviction": getattr(self.allocator, "digest", "llvm")}
        return ", ".join(f"{name}={v!r}" for name, v in values.items() if v != usual[name])

    def for_tuning(self, task: str) -> Selection:
        """The flags that a "layer", "network" or "device" task may read, and its records' key.

        A flag that version 1 lacks is in the key only if it is not at its default.
        """
        usual = {f.name: f.default for f in fields(self) if task in f.metadata.get("tunes", ())}
        values = {name: getattr(self, name) for name in usual}
        named = [name for name in values if name not in _UNNAMED_IN_KEYS]
        key = [values[name] for name in _UNNAMED_IN_KEYS if name in values]
        key += [[name, values[name]] for name in named if values[name] != usual[name]]
        return Selection(**values, key=key)

    @property
    def allocator(self) -> Allocator | None:
        return _allocator_for(self.eviction)

    @property
    def is_opencl(self) -> bool:
        return self.target == "opencl"

    @property
    def machine(self) -> Target:
        if self.is_opencl:
            raise InputError(ONLY_FOR_THE_CPU)
        target = target_named(self.target)
        return target if self.vectorize else replace(target, lanes=1)

    def __post_init__(self) -> None:
        whole_number("threads", self.threads, 1, MOST_THREADS)
        for name, choices in _CHOICES.items():
            if (value := getattr(self, name)) not in choices:
                raise InputError(f"{name}={value!r} is not available. {suggest(value, choices)}")
        for name in SWITCHES:
            if not isinstance(value := getattr(self, name), bool):
                raise InputError(f"{name} must be True or False, not {value!r}.")
        is_number = isinstance(self.tune, int | float) and not isinstance(self.tune, bool)
        if not is_number or not 0 <= self.tune <= LONGEST_TUNING:
            raise InputError(
                f"tune must be a number of seconds from 0 to {LONGEST_TUNING}, not {self.tune!r}."
            )
        self._check_the_target()

    def _check_the_target(self) -> None:
        if self.precision == "float16" and not self.is_opencl:
            raise InputError("precision='float16' is only for target='opencl'.")
        if self.precision == "int8" and self.is_opencl:
            raise InputError("target='opencl' has no int8. Give precision='float32' or 'float16'.")
        if self.is_opencl and str(self.eviction).lower() != "llvm":
            raise InputError("With target='opencl' the driver allocates registers. Drop eviction=.")


def _allocator_for(eviction: Any) -> Allocator | None:
    if isinstance(eviction, str) and eviction.lower() == "llvm":
        return None
    from cocolab.mlgo.allocating import allocator_for  # only those who use it wait for it

    return allocator_for(eviction)
