"""Lesson 8: tiling, roofline and auto-tuning."""

from cocolab.course.exercise import Answer, Trial, exercise


@exercise
def least_seconds(answer: Answer) -> None:
    cases = [
        ([(600, 10)], 6.0, "This layer waits for arithmetic."),
        ([(100, 40)], 4.0, "This layer waits for memory."),
        ([(0, 20)], 2.0, "A layer with no FLOPs still moves its bytes."),
        ([(600, 10), (100, 40)], 10.0, "Each layer meets its own limit, one after the other."),
    ]
    for layers, seconds, hint in cases:
        Trial(answer, layers=layers, peak=100, bandwidth=10).expect(seconds, hint)


@exercise
def block_size(answer: Answer) -> None:
    cases = [
        (8, 1, 1, 4, 576, 4, "One channel's patch is 3 x 3 vectors of 16 bytes."),
        (8, 2, 4, 8, 1600, 2, "One channel's patch is 4 x 6 vectors of 32 bytes."),
        (3, 1, 1, 4, 5000, 3, "Everything fits, so one block will do."),
        (10, 1, 1, 4, 1296, 5, "Nine would fit, but two blocks of five are better than 9 and 1."),
        (7, 1, 1, 4, 720, 4, "Two blocks are enough, if the first takes the odd channel."),
        (4, 1, 1, 4, 100, 1, "Nothing fits, but a block has at least one channel."),
    ]
    for channels, rows, cols, lanes, cache, size, hint in cases:
        trial = Trial(answer, channels=channels, rows=rows, cols=cols, lanes=lanes, cache=cache)
        trial.expect(size, hint)


@exercise
def climb(answer: Answer) -> None:
    """Checks a hill climb. A schedule is a place in a list of times, so no clock is involved."""
    cases = [
        ([3, 2], 0, 9),
        ([2, 1, 3], 1, 9),
        ([5, 4, 3, 2, 6], 0, 9),
        ([1, 2, 3, 4, 5], 3, 9),
        ([2, 2, 2], 1, 9),
        ([5, 4, 3, 2, 1], 2, 9),
        ([9, 8, 7, 6, 5, 4], 0, 3),
        ([7, 5, 6], 1, 2),
    ]
    for times, start, budget in cases:
        _try_to_climb(answer, times, start, budget)


class _OverBudget(Exception):
    """Ends a search that would measure for ever."""


def _try_to_climb(answer: Answer, times: list[int], start: int, budget: int) -> None:
    measured: list[int] = []

    def neighbours(place: int) -> list[int]:
        return [other for other in (place - 1, place + 1) if 0 <= other < len(times)]

    def measure(place: int) -> float:
        measured.append(place)
        if len(measured) > budget:
            raise _OverBudget
        return times[place]

    def search(_times: list[int], start: int, budget: int) -> int | None:
        try:
            return answer(start, neighbours, measure, budget)
        except _OverBudget:
            return None

    trial = Trial(search, times=times, start=start, budget=budget)
    story = f"Here a schedule is a place in `times`, and you measured {measured}."
    if len(set(measured)) < len(measured):
        raise trial.wrong(f"{story} Measure each only once.", given=measured)
    if len(measured) > budget:
        raise trial.wrong(f"{story} That is over the budget.", given=measured)
    best = min(measured or [start], key=times.__getitem__)
    if start not in measured:
        raise trial.wrong(f"{story} Measure the start too.")
    seen = [times[place] for place in measured]
    leaders = [measured[n] for n, time in enumerate(seen) if time == min(seen[: n + 1])]
    if strays := set(measured) - {start}.union(*map(neighbours, leaders)):
        raise trial.wrong(f"{story} But {min(strays)} was never next to the best so far.")
    if trial.given not in measured or times[trial.given] > times[best]:
        raise trial.wrong(f"{story} Give the best of those.", wanted=best)
    if len(measured) < budget and (left := set(neighbours(trial.given)) - set(measured)):
        raise trial.wrong(f"{story} There was budget left to try its neighbour {min(left)}.")
