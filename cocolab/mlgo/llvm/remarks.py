"""What LLVM prints as it works: the names that its questions leave out, and what spills cost."""

import re

from cocolab.mlgo.llvm.channel import Question

NAMING_REFUSALS = "-pass-remarks-missed=^inline$"
NAMING_CALLS = ("-opt-bisect-limit=-1", "-pass-remarks=inline-ml", "-pass-remarks-missed=^inline")
COSTING_SPILLS = ("-pass-remarks-missed=regalloc", "-pass-remarks-analysis=prologepilog")
# For each time that one runs, as in MLGO.
WEIGHTS = {b"reloads": 4.0, b"spills": 1.0, b"copies": 0.2}

_INLINER = b") inline on ("
_REMARK = re.compile(rb"^remark: .*?:\d+:\d+: (.*)(?:true|false)$", re.MULTILINE)
_REFUSAL = re.compile(rb"'(.*)' not inlined into '")
_COST = re.compile(rb"(\S+) total (?:folded )?(spills|reloads|copies) cost")
_FRAME = re.compile(rb"stack bytes in function '(.*)'$")


def last_caller(printed: bytes) -> str:
    """The function that the inliner last began on. Mutually recursive ones come as "f, g"."""
    _, found, rest = printed.rpartition(_INLINER)
    return rest.partition(b")\n")[0].decode(errors="replace") if found else ""


def last_refused(printed: bytes) -> str:
    """The callee of the coming question, which LLVM names only if it would leave the call."""
    refusal = _REFUSAL.search(printed[:-1].rpartition(b"\n")[2])
    return refusal[1].decode(errors="replace") if refusal else ""


def callee_of(question: Question, printed_next: bytes) -> str:
    """A decision's callee. The remark is its name, with LLVM's features run on to the end."""
    if (remark := _REMARK.search(printed_next)) is None:
        return ""
    names = question.layout.names or ()
    features = question.features.tolist()[: names.index("inlining_default") + 1]
    return remark[1].decode(errors="replace").removesuffix("".join(map(str, features)))


def spill_costs(printed: bytes) -> dict[str, float]:
    """The spill cost of one call of each function, by LLVM's estimate of how often its blocks run.

    The allocator's remark names no function, but the next one does.
    """
    costs, pending = {}, 0.0
    for line in printed.splitlines():
        if line.endswith(b"generated in function"):
            pending += sum(float(times) * WEIGHTS[kind] for times, kind in _COST.findall(line))
        elif frame := _FRAME.search(line):
            costs[frame[1].decode(errors="replace")], pending = pending, 0.0
    return costs
