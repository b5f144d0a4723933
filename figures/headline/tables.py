"""Prints the results in Markdown."""

import math
import statistics
from collections.abc import Sequence

from cocolab.explore.bench.rivals import RIVALS
from cocolab.measure.timing import Timing, cpu_name, median_ratio
from figures.headline.network import GOALS
from figures.headline.racing import DENSE, ROUNDED, Row, Score, chosen_at
from figures.speed import THREADS, milliseconds, print_row

CHOSEN, DROPS = chosen_at(1), (0.5, 1, 2, 5)
PRECISIONS = ("float32", "int8")


def print_tables(rows: Sequence[Row], scored: str, pictures: int) -> None:
    if not rows:
        return
    names = dict.fromkeys(who.split()[0] for who in rivals_in(rows))
    versions = ", ".join(f"{name} {RIVALS[name].version}" for name in names)
    print(f"{cpu_name()}; batch 1; scored on {pictures:,} pictures of {scored}; {versions}.")
    for table in headline, gains, accuracies, times, costs, fronts:
        table(rows)
    print()
    for row in rows:
        for who, why in row.left_out.items():
            print(f"{who} is not timed on {title(row)}. {why}")
        for drop, search in row.searches.items():
            for note in search["notes"]:
                print(f"{title(row)}, {chosen_at(drop)}: {note}")


def headline(rows: Sequence[Row]) -> None:
    start(
        "With `drop=1`. Pairs are on 1 and 2 threads.",
        *("ms", "Fastest rival", "Lead over it", "Goal", "Lead over float32"),
        *("Points lost", "Agreement"),
    )
    for row in rows:
        rivals, leads = zip(*(lead(row, n, PRECISIONS) for n in THREADS), strict=True)
        goal, score = GOALS[row.name].lead, row.scores[CHOSEN]
        print_row(
            title(row),
            " / ".join(f"{statistics.median(row.rounds[n][CHOSEN]):.3g}" for n in THREADS),
            " / ".join(dict.fromkeys(rivals)),
            factors(leads),
            f"{goal:g}x, {'met' if min(leads) >= goal else '**missed**'}",
            factors([lead(row, n, ["float32"])[1] for n in THREADS]),
            f"{score.lost:z.1f}",
            f"{score.agreement:.1f}%",
        )
    scores = [row.scores[CHOSEN] for row in rows]
    mean = statistics.mean(score.lost for score in scores)
    margin = math.hypot(*(score.margin for score in scores)) / len(scores)
    print(
        f"\nThe mean loss over the {len(rows)} is {mean:z.2f} ± {margin:.2f} points, and the worst "
        f"is {max(score.lost for score in scores):z.1f}."
    )


def gains(rows: Sequence[Row]) -> None:
    start(
        "What each step gains, on 1 and 2 threads: cocolab's float32 over the fastest rival's, its "
        "unpruned int8 over that, and the chosen network over that.",
        *("Compiling", "Rounding", "Pruning"),
    )
    for row in rows:
        rounded = ROUNDED if ROUNDED in row.scores else DENSE
        print_row(
            title(row),
            factors([lead(row, n, ["float32"], DENSE)[1] for n in THREADS]),
            factors([gain(row, n, DENSE, rounded) for n in THREADS]),
            factors([gain(row, n, rounded, CHOSEN) for n in THREADS]),
        )


def accuracies(rows: Sequence[Row]) -> None:
    rivals = list(dict.fromkeys(who for row in rows for who in row.scores if "int8" in who))
    start(
        "Points lost ± their standard error, and the agreement with the dense network.",
        *("Dense top-1", "Estimated by the search", "Chosen", "Unpruned int8", *rivals),
    )
    for row in rows:
        estimate = "{value:.2f} ± {margin:.2f}".format(**row.searches[1]["loss"])
        cells = (in_words(row.scores.get(who)) for who in (CHOSEN, ROUNDED, *rivals))
        print_row(title(row), f"{row.scores[DENSE].top1:.1f}%", estimate, *cells)


def times(rows: Sequence[Row]) -> None:
    rivals = rivals_in(rows)
    start("Milliseconds.", "Threads", *rivals, "cocolab float32", "cocolab int8", "Chosen")
    for row in rows:
        for threads, rounds in row.rounds.items():
            timings = {who: Timing(tuple(taken)) for who, taken in rounds.items()}
            cells = (milliseconds(timings.get(who)) for who in (*rivals, DENSE, ROUNDED, CHOSEN))
            print_row(title(row), threads, *cells)


def costs(rows: Sequence[Row]) -> None:
    start("What the search takes.", "Minutes", "Core-minutes", "Peak GB", "Goal")
    for row in rows:
        search, goal = row.searches[1], GOALS[row.name]
        minutes, gigabytes = search["seconds"] / 60, search["gigabytes"]
        is_met = minutes <= goal.minutes and gigabytes <= goal.gigabytes
        print_row(
            title(row),
            f"{minutes:.1f}" + ", after another search" * search["had_head_start"],
            f"{search['core_seconds'] / 60:.1f}",
            f"{gigabytes:.1f}",
            f"{goal.minutes:g} minutes, {goal.gigabytes:g} GB, {'met' if is_met else '**missed**'}",
        )


def fronts(rows: Sequence[Row]) -> None:
    start(
        "The speed-up over cocolab's float32 on 1 thread, with the loss on held-out pictures in "
        "brackets. A ~ marks a loss that was interpolated, and not checked.",
        *(f"`{chosen_at(drop)}`" for drop in DROPS),
    )
    for row in rows:
        print_row(title(row), *(on_front(row, drop) for drop in DROPS))


def on_front(row: Row, drop: float) -> str:
    """The result of a search with this drop, or else the best point on the front of `drop=1`."""
    if search := row.searches.get(drop):
        who = chosen_at(drop)
        losses = f"{search['loss']['value']:.2f}; {row.scores[who].lost:z.1f} scored"
        return f"{gain(row, 1, DENSE, who):.2f}x ({losses})"
    # The search aims its estimates at these very drops, and they may land just over.
    within = [point for point in row.searches[1]["front"] if point["loss"] <= 1.05 * drop]
    best = max(within, key=lambda point: point["speed_up"])
    return f"{best['speed_up']:.2f}x ({'' if best['checked'] else '~'}{best['loss']:.2f})"


def lead(
    row: Row, threads: int, precisions: Sequence[str], ours: str = CHOSEN
) -> tuple[str, float]:
    """The rival that comes nearest, and by how much cocolab leads it."""
    rivals = (who for who in row.rounds[threads] if who.endswith(tuple(precisions)))
    return min(((who, gain(row, threads, who, ours)) for who in rivals), key=lambda pair: pair[1])


def gain(row: Row, threads: int, before: str, after: str) -> float:
    return median_ratio(row.rounds[threads][before], row.rounds[threads][after])


def rivals_in(rows: Sequence[Row]) -> list[str]:
    timed = {who for row in rows for rounds in row.rounds.values() for who in rounds}
    return [who for each in PRECISIONS for name in RIVALS if (who := f"{name} {each}") in timed]


def start(caption: str, *headings: str) -> None:
    print(f"\n{caption}\n")
    print_row("Network", *headings)
    print("|---" + "|--:" * len(headings) + "|")


def title(row: Row) -> str:
    return GOALS[row.name].title


def factors(values: Sequence[float]) -> str:
    return " / ".join(f"{value:.2f}x" for value in values)


def in_words(score: Score | None) -> str:
    return f"{score.lost:z.1f} ± {score.margin:.1f}, {score.agreement:.1f}%" if score else ""
