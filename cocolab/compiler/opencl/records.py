"""The schedules that tuning has found on a device, kept as those for the CPU are."""

import dataclasses
from typing import Any, NamedTuple

from cocolab.compiler.opencl.kernels.convolution import Schedule
from cocolab.compiler.opencl.launch import Launch
from cocolab.compiler.opencl.tasks import Task
from cocolab.tuning import records


class Record(NamedTuple):
    schedule: Schedule
    budget: float  # the `tune=` that found it; only a larger one searches again


def look_up(task: Task) -> Record | None:
    def parse(contents: dict[str, Any], budget: float) -> Record:
        if not task.allows(schedule := Schedule(**contents["schedule"])):
            raise ValueError("its schedule is not legal for the layer")
        return Record(schedule, budget)

    return records.parsed(task, parse)


def store(task: Task, record: Record) -> None:
    contents = {"schedule": dataclasses.asdict(record.schedule), "budget": record.budget}
    records.write(task, contents)


def scheduled(task: Task, tuned: Schedule | None) -> tuple[Schedule, Launch]:
    """As just tuned, or as on record, unless these weights are too many for that schedule."""
    if tuned is None and (record := look_up(task)):
        tuned = record.schedule
    if tuned and task.device.takes(launch := task.launch(tuned)):
        return tuned, launch
    return task.default, task.launch(task.default)
