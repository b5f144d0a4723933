"""Runs the Training tab's course on a thread of its own, so that the sliders stay alive."""

import time
from functools import partial

from cocolab.explore.study.training_run import Trained, TrainingRun
from cocolab.explore.study.validation import size_of
from cocolab.lab.page import box, drawing
from cocolab.lab.workbench import cards
from cocolab.lab.workbench.display import Status
from cocolab.lab.workbench.training_tab import TrainingTab, curves_figure, in_words
from cocolab.lab.worker import Worker
from cocolab.support.progress import Progress

_SECONDS_BETWEEN_NUMBERS = 0.25
_DRAWING_SHARE = 0.1  # of the time, at most


class Trainer:
    """It is also its worker's observer."""

    def __init__(self, tab: TrainingTab, status: Status, *, background: bool) -> None:
        self._tab, self._status = tab, status
        self.worker = Worker(self, background=background)
        self.course: TrainingRun | None = None
        self.trained: Trained | None = None
        self._numbers_due = self._drawing_due = 0.0
        self._ending = "Stopped."
        tab.stop.on_click(lambda _: self.stop())
        tab.resume.on_click(lambda _: self.course and self.start(self.course))

    def start(self, course: TrainingRun) -> None:
        """Begin it or go on with it, in place of any that runs."""
        self._status.forget()
        with self.worker.nothing_shown():
            self.worker.cancel()
            if course is not self.course:
                self.course, self.trained = course, None
                self._tab.begin(str(course))
            self._ending = "Stopped."
            self._tab.offer(self._tab.stop)
            self._tab.say("Starting...")
        self.worker.post("train", partial(self._run, course))

    def stop(self) -> None:
        with self.worker.nothing_shown():
            if not self._tab.stop.disabled:
                self._tab.offer()
                self._tab.say("Stopping...")
            self.worker.cancel()

    def progressed(self, progress: Progress) -> None:
        reports = self.course.reports if self.course else []
        if not reports or reports[-1].step == reports[-1].steps:  # in between, the steps speak
            self._tab.say(f"{progress.label}...")

    def warned(self, message: str) -> None:
        self._status.warned(message)

    def failed(self, error: BaseException) -> None:
        self._ending = "Failed."
        self._status.failed(error)

    def rested(self) -> None:
        tab, reports = self._tab, self.course.reports if self.course else []
        if self.trained:
            tab.say("Finished. The network is bench.trained, and Save writes it to files.")
        else:
            tab.say(f"{self._ending} {in_words(reports[-1]) if reports else ''}")
        tab.offer(tab.start, tab.save if self.trained else tab.resume)

    def _run(self, course: TrainingRun) -> None:
        try:
            trained = course.run(partial(self._stepped, course))
        finally:
            self._draw(course)
        study, settings = course.study, course.settings
        untrained = {settings.method: study.score(settings)} if study.has_scored(settings) else {}
        both = trained.compiled, study.dense(settings.flags)
        flops, dense_flops = (size_of(network)["flops"] for network in both)
        shown = [
            cards.accuracy_card(trained.score, study.dense_score, "trained", untrained),
            cards.flops_card(flops, dense_flops),
        ]
        with self.worker.still_wanted():
            self.trained = trained
            self._tab.outcome.show(box("coco-pair", *(box("coco-card", card) for card in shown)))

    def _stepped(self, course: TrainingRun) -> None:
        if time.monotonic() >= self._drawing_due:
            self._draw(course)
        if time.monotonic() >= self._numbers_due and course is self.course:
            self._numbers_due = time.monotonic() + _SECONDS_BETWEEN_NUMBERS
            self._tab.say(in_words(course.reports[-1]))
            self._tab.bar.value = course.reports[-1].step / course.reports[-1].steps

    def _draw(self, course: TrainingRun) -> None:
        if not course.reports:
            return
        start = time.monotonic()
        html = drawing(curves_figure(course.reports))
        self._drawing_due = start + (time.monotonic() - start) / _DRAWING_SHARE
        with self.worker.nothing_shown():
            if course is self.course:
                self._tab.curves.show(html)
                self._tab.bar.value = course.reports[-1].step / course.reports[-1].steps
