"""The call graph at each of the inliner's questions, from the IR that LLVM prints.

It prints the module before and after, and each function before and after its turn. Only within a
function's turn are the calls and sizes estimated here, by adding in those of what was inlined.
"""

import contextlib
import re
from collections import Counter, defaultdict
from itertools import islice
from typing import NamedTuple

from cocolab.errors import InputError
from cocolab.mlgo.learning.credit import reachable
from cocolab.mlgo.llvm import remarks
from cocolab.mlgo.llvm.objects import function_sizes, size_of
from cocolab.mlgo.teaching.transcripts import Transcript

PRINTING = (
    *remarks.NAMING_CALLS,
    "-print-before=inline",
    # The first and the last of these passes see the whole module.
    "-print-after=always-inline,function-attrs,rel-lookup-table-converter",
)
ASKED, WAITING, KEPT, INLINED = "asked", "waiting", "kept", "inlined"

_NAME = rb'@("[^"]*"|[-\w$.]+)'
_DEFINITION = re.compile(rb"^define ([^@\n]*)" + _NAME + rb"\(.*\n((?:.*\n)*?)\}$", re.MULTILINE)
_CALL = re.compile(rb"^  (?:\S+ = )?(?:\w+ )?(?:call|invoke) [^@\n]*" + _NAME + rb"\(", re.M)
_GLOBAL = re.compile(rb"^@\S+ = (.*)", re.MULTILINE)
_INSTRUCTION = re.compile(rb"^  [%a-z]", re.MULTILINE)
_DISCARDABLE = re.compile(rb"internal|private|linkonce(?:_odr)?|available_externally")
_LAST_DUMP = b"*** IR Dump After RelLookupTableConverterPass"


class Function(NamedTuple):
    linkage: str  # empty for one that must stay, as other modules may call it
    instructions: int
    calls: Counter[str]
    pointers: frozenset[str]  # what it mentions but does not call
    is_estimated: bool = False


class CallGraph(NamedTuple):
    functions: dict[str, Function]
    decided: Counter[tuple[str, str, int]]  # caller, callee and answer
    pinned: frozenset[str]  # what the module's data points to
    caller: str = ""  # of the call in question
    callee: str = ""
    other_callers: tuple[str, ...] = ()  # that it may be in, for all that LLVM says
    sizes: dict[str, float] | None = None  # in bytes, once there is object code

    @property
    def gone(self) -> set[str]:
        """The functions that nothing leads to any more."""
        links = defaultdict(set, {n: {*f.calls, *f.pointers} for n, f in self.functions.items()})
        roots = [name for name, function in self.functions.items() if not function.linkage]
        return set(self.functions) - reachable([*roots, *self.pinned], links)

    @property
    def edges(self) -> dict[tuple[str, str], Counter[str]]:
        """For each caller and callee, how many calls are in each state."""
        found: dict[tuple[str, str], Counter[str]] = defaultdict(Counter)
        for (caller, callee, inlined), count in self.decided.items():
            if inlined:
                found[caller, callee][INLINED] = count
        gone = self.gone - {self.caller}
        for caller, function in self.functions.items():
            for callee, count in function.calls.items() if caller not in gone else ():
                asked = (caller, callee) == (self.caller, self.callee)
                kept = min(count - asked, self.decided[caller, callee, 0])
                states = {ASKED: int(asked), KEPT: kept, WAITING: count - asked - kept}
                found[caller, callee] += Counter(states)
        return {pair: states for pair, states in found.items() if {*pair} <= self.functions.keys()}

    def around(self, most: int) -> list[str]:
        """The functions nearest to the call in question, or else to the last that was decided."""
        beside = defaultdict(list)
        for caller, callee in self.edges:
            beside[caller].append(callee)
            beside[callee].append(caller)
        call = (self.caller, self.callee) if self.caller else next(reversed(self.decided), ())[:2]
        found = [name for name in dict.fromkeys(call) if name in self.functions]
        found = found or list(self.functions)[:most]
        for name in islice(found, most):  # it grows as we go
            found += [other for other in dict.fromkeys(beside[name]) if other not in found]
        near = set(found[:most] if len(self.functions) > most else self.functions)
        return [name for name in self.functions if name in near]


def read(transcript: Transcript) -> tuple[list[CallGraph], CallGraph, float]:
    """The graph at each question and at the end, and the bytes of code."""
    questions, choices, printed, object_code = transcript
    functions, decided = dict[str, Function](), Counter[tuple[str, str, int]]()
    pinned, group, graphs = _pointed_to(printed[0]), "", []
    for question, choice, before, after in zip(
        questions, choices, printed, printed[1:], strict=False
    ):
        functions |= _functions_in(before)
        group, callee = remarks.last_caller(before) or group, remarks.callee_of(question, after)
        caller, *others = _callers_among(group, callee, functions)
        graphs.append(
            CallGraph(dict(functions), decided.copy(), pinned, caller, callee, (*others,))
        )
        decided[caller, callee, choice] += 1
        if choice and {caller, callee} <= functions.keys():
            functions[caller] = _with_inlined(functions[caller], callee, functions[callee])

    during, _, last = printed[-1].rpartition(_LAST_DUMP)
    left = _functions_in(last)
    functions |= _functions_in(during)
    dropped = {name: f._replace(linkage=f.linkage or "internal") for name, f in functions.items()}
    sizes = {}
    with contextlib.suppress(InputError):  # not every format tells each function's size
        sizes = function_sizes(object_code)
    ending = CallGraph(dropped | left, decided, frozenset(left), sizes=sizes)
    return graphs, ending, size_of(object_code).code


def _callers_among(group: str, callee: str, functions: dict[str, Function]) -> list[str]:
    """The members of a group that call the callee. LLVM names mutually recursive ones together."""
    members = [group] if group in functions else group.split(", ")
    return [n for n in members if n in functions and callee in functions[n].calls] or members[:1]


def _with_inlined(caller: Function, name: str, callee: Function) -> Function:
    return Function(
        caller.linkage,
        caller.instructions + callee.instructions - 2,  # less the call and the return
        caller.calls - Counter([name]) + callee.calls,
        caller.pointers | callee.pointers,
        is_estimated=True,
    )


def _functions_in(text: bytes) -> dict[str, Function]:
    functions = {}
    for prefix, name, body in _DEFINITION.findall(text):
        linkage = _DISCARDABLE.match(prefix)
        calls = Counter(map(_unquoted, _CALL.findall(body)))
        pointers = Counter(map(_unquoted, re.findall(_NAME, body))) - calls
        functions[_unquoted(name)] = Function(
            linkage[0].decode() if linkage else "",
            len(_INSTRUCTION.findall(body)),
            calls,
            frozenset(pointers),
        )
    return functions


def _pointed_to(module: bytes) -> frozenset[str]:
    return frozenset(map(_unquoted, re.findall(_NAME, b"\n".join(_GLOBAL.findall(module)))))


def _unquoted(name: bytes) -> str:
    raw = re.sub(rb"\\(\\|\w\w)", _unescaped, name.strip(b'"'))
    return raw.decode(errors="replace")


def _unescaped(escape: re.Match[bytes]) -> bytes:
    return escape[1] if escape[1] == b"\\" else bytes.fromhex(escape[1].decode())
