"""A compilation with everything that LLVM printed on the way, question by question."""

from dataclasses import replace
from typing import Any, NamedTuple

from cocolab.errors import InputError
from cocolab.mlgo.corpus import Unit
from cocolab.mlgo.episodes import ASKING, EVICTION, Advisor, Compilation
from cocolab.mlgo.llvm.channel import Question
from cocolab.mlgo.llvm.process import MODULES_PER_PROCESS, Llvm

MOST_QUESTIONS, MOST_SECONDS = 3000, 20


class Transcript(NamedTuple):
    questions: list[Question]
    choices: list[int]
    printed: list[bytes]  # before each question, and after the last
    output: bytes


class Transcriber:
    """Makes transcripts, in a child process of its own that lasts until `close`."""

    def __init__(self, problem: str, printing: tuple[str, ...], *, asks: bool) -> None:
        self._problem, self._asks = problem, asks
        self._options = ASKING[problem] * asks + printing
        self._llvm: Llvm | None = None
        self._modules = 0

    def ready(self, unit: Unit) -> Unit:
        """The unit as `episodes.ready_for` makes it."""
        if self._problem != EVICTION or unit.optimised:
            return unit
        return replace(unit, code=self.compile(unit, emit=False).output, optimised=True)

    def compile(self, unit: Unit, advisor: Advisor | None = None, **changes: Any) -> Transcript:
        self._modules += 1
        if self._modules % MODULES_PER_PROCESS == 0:
            self.close()
        llvm = self._llvm = self._llvm or Llvm(self._options)
        questions, choices, printed = list[Question](), list[int](), list[bytes]()
        options: Any = {"asks": self._asks, "logged": False, "timeout": MOST_SECONDS, **changes}
        try:
            compilation = Compilation(self._problem, unit, llvm=llvm, **options)
            while (question := compilation.question) is not None and advisor is not None:
                if len(questions) == MOST_QUESTIONS:
                    raise InputError(
                        f"{unit.name} raises over {MOST_QUESTIONS:,} questions, which is too many "
                        "to play through. Give a smaller module."
                    )
                printed.append(compilation.printed)
                questions.append(question)
                choices.append(advisor(question))
                compilation.answer(choices[-1])
        except BaseException:
            self.close()  # or it would spin, waiting for an answer
            raise
        output = compilation.episode.object_code
        return Transcript(questions, choices, [*printed, compilation.printed], output)

    def close(self) -> None:
        if self._llvm is not None:
            self._llvm.close()
        self._llvm = None
