"""`search`: the smallest or fastest of many pruned networks that is accurate enough.

Candidates share their pieces. So each piece is taught once to imitate the dense network, and a
candidate that is assembled from those starts close to where it can end.
"""

import math
from collections.abc import Callable, Sequence
from functools import partial
from typing import Any

import torch
from torch import Tensor, nn

from cocolab.batches import batches
from cocolab.compiler import compile
from cocolab.compiler.flags import Flags
from cocolab.errors import InputError
from cocolab.explore.crews import Crew, Failure, crew_for, require_client
from cocolab.explore.wootz import space
from cocolab.explore.wootz.findings import Search
from cocolab.explore.wootz.network import Inheritance, Network, require_filters_to_remove
from cocolab.explore.wootz.records import Records
from cocolab.explore.wootz.space import Configuration
from cocolab.explore.wootz.workshop import Schedule, Trained, Workshop
from cocolab.graph.modules import plain_copy, require_module
from cocolab.measure.timing import race
from cocolab.options import is_finite_number, refuse_unknown, whole_number
from cocolab.progress import track

OBJECTIVES, BLOCKS = ("smallest", "fastest"), ("sequitur", "modules")
MOST_STEPS, MOST_DATA_BYTES = 10**8, 2**33
BLOCKS_IN_A_PASS = 24  # more would spare little of the teacher's time, and lose more to a kill
TIMING_ROUNDS, TURN_SECONDS = 3, 0.02


def search(
    model: nn.Module,
    data: Any,
    validation: Any,
    *,
    accuracy: float | Sequence[float] | None = None,
    drop: float | Sequence[float] | None = None,
    objective: str = "smallest",
    configurations: Any = 100,
    choices: Any = (0.3, 0.5, 0.7),
    blocks: str | None = "sequitur",
    screen: bool = True,
    steps: int = 100,
    block_steps: int = 150,
    rate: float = 0.01,
    block_rate: float = 0.05,
    batch_size: int = 64,
    loss: Callable[[Any, Any], Tensor] | None = None,
    metric: Callable[[Tensor, Tensor], Any] | None = None,
    flags: dict[str, Any] | None = None,
    seed: int = 0,
    threads: int = 1,
    client: Any = None,
    report: Callable[[Search], object] | None = None,
    **unknown: Any,
) -> Search:
    """Try configurations from the smallest or fastest on, until one is accurate enough.

    That is `accuracy` on `validation`, or `drop` points below the dense network, 1 by default.
    `configurations` is a list, each with a choice for each module, or how many to draw from
    `choices`. A choice is the share of filters to remove, or a `Recipe`. `blocks=None` is the
    baseline, with nothing pre-trained. `screen` spares the hopeless their fine-tuning.
    If it is interrupted, the same call goes on.
    """
    refuse_unknown(unknown, list(search.__kwdefaults__ or ()), "option")
    refuse_unknown([objective], OBJECTIVES, "objective")
    refuse_unknown([] if blocks is None else [blocks], BLOCKS, "kind of blocks")
    require_module(model)
    require_client(client)
    targets, flags = _targets(accuracy, drop), dict(flags or {})
    Flags.of(flags)
    schedules = _schedule("block_", block_steps, block_rate), _schedule("", steps, rate)
    size, seed = (
        whole_number("batch_size", batch_size, 2, 2**16),
        whole_number("seed", seed, 0, 2**63),
    )
    threads = whole_number("threads", threads, 1, 1024)
    model, sets = (
        plain_copy(model).cpu().eval(),
        (_read(data, "data"), _read(validation, "validation")),
    )
    inputs = sets[0][0]

    network = Network.of(model, inputs[torch.arange(size) % len(inputs)])
    candidates = space.configurations_of(configurations, choices, len(network.modules), seed)
    pieces = [piece for each in candidates for piece in space.pieces_of(each)]
    require_filters_to_remove(network, pieces)
    inheritance = Inheritance(model, network, pieces, inputs[:1])
    shop = Workshop(
        network, inheritance.states, *sets, size, *schedules, loss, metric, seed, threads
    )
    found = Search(shop, inheritance, Records(shop), candidates, blocks, targets, objective)
    found.screens = bool(screen and found.blocks)
    if objective == "fastest":  # before any worker is busy, as they may be on this machine
        found.order_by(_latencies(found, inputs[:1], flags))
    with crew_for(shop, client) as crew:
        _pretrain(found, crew)
        _explore(found, crew, report or (lambda _: None))
    return found


def _targets(accuracy: Any, drop: Any) -> Callable[[float], list[float]]:
    """The thresholds, given the dense network's score."""
    if accuracy is not None and drop is not None:
        raise InputError("Give accuracy or drop, not both.")
    name, given = ("accuracy", accuracy) if accuracy is not None else ("drop", drop)
    numbers = list(given) if isinstance(given, list | tuple) else [1 if given is None else given]
    if not numbers or not all(is_finite_number(number) for number in numbers):
        raise InputError(f"{name} must be a number or a list of them, not {given!r:.60}.")
    return lambda dense: [float(n) if name == "accuracy" else dense - n / 100 for n in numbers]


def _schedule(prefix: str, steps: Any, rate: Any) -> Schedule:
    if not is_finite_number(rate) or rate <= 0:
        raise InputError(f"{prefix}rate must be a number above 0, not {rate!r:.60}.")
    return Schedule(whole_number(f"{prefix}steps", steps, 0, MOST_STEPS), float(rate))


def _read(data: Any, name: str) -> tuple[Tensor, Tensor]:
    inputs, labels, total = [], [], 0
    for batch in track(batches(data, 256), f"Reading the {name}"):
        if batch.labels is None:
            raise InputError(
                f"The {name} has no labels, and a search fine-tunes and scores on them."
            )
        if (total := total + batch.inputs.nbytes) > MOST_DATA_BYTES:
            raise InputError(f"The {name} is over {MOST_DATA_BYTES >> 30} GiB. Give a part of it.")
        inputs.append(batch.inputs.detach().cpu())
        labels.append(batch.labels.detach().cpu())
    return torch.cat(inputs), torch.cat(labels)


def _latencies(found: Search, example: Tensor, flags: dict[str, Any]) -> list[float]:
    """Speed depends on where the zeros are and not on training, so it is known beforehand.

    Each is timed in turn with one dense network, which takes the machine's drift out.
    """
    key = found.configurations, [repr(Flags.of(flags)), list(example.shape)]
    if (known := found.records.latencies(*key)) is not None:
        return known
    dense = partial(compile(found.inheritance.as_module((), {}), example, **flags), example)
    shares, references = [], []
    for configuration in track(found.configurations, "Timing the candidates"):
        pieces, state = space.pieces_of(configuration), found.shop.assembled(configuration)
        fast = compile(found.inheritance.as_module(pieces, state), example, **flags)
        contenders = {"dense": dense, "pruned": partial(fast, example)}
        times = race(contenders, TIMING_ROUNDS, turn_seconds=TURN_SECONDS)
        shares.append(times["pruned"].median / times["dense"].median)
        references.append(times["dense"].median)
    latencies = [share * sorted(references)[len(references) // 2] for share in shares]
    found.records.add_latencies(*key, latencies)
    return latencies


def _pretrain(found: Search, crew: Crew) -> None:
    for block in found.blocks:
        if known := found.records.block(block):
            found.pretrained[block] = known
    missing = [block for block in found.blocks if block not in found.pretrained]
    passes = min(len(missing), max(crew.hands, math.ceil(len(missing) / BLOCKS_IN_A_PASS)))
    for number in range(passes):
        group = tuple(missing[number::passes])
        crew.start(group, Workshop.pretrain, group)
    for _ in track(range(passes), "Pre-training blocks"):
        group, outcome = crew.next_finished()
        if isinstance(outcome, Failure):
            raise InputError(f"Blocks could not be pre-trained. {outcome}") from outcome.error
        for block, trained in zip(group, outcome, strict=True):
            found.pretrained[block] = trained
            found.records.add_block(block, trained)


def _explore(found: Search, crew: Crew, report: Callable[[Search], object]) -> None:
    """Trials may end in any order, but count in the objective's. So workers change no answer."""
    ended: dict[Configuration, Trained | str] = {}
    waiting = iter(found.configurations)
    for configuration in track(found.configurations, "Trying configurations"):
        while configuration not in ended:
            if crew.busy < crew.hands and (following := next(waiting, None)):
                # The floor only rises, so a trial that starts early does all that it would later.
                blocks, floor = found.blocks_for(following), found.floor()
                known = found.records.trial(following, blocks)
                if known and (known.first_score < floor or not math.isnan(known.score)):
                    ended[following] = known
                else:
                    states = [found.pretrained[block].state for block in blocks]
                    crew.start(following, Workshop.trial, following, states, floor)
            else:
                finished, outcome = crew.next_finished()
                ended[finished] = _recorded(found, finished, outcome)
        found.add(configuration, ended.pop(configuration))
        report(found)
        if found.is_satisfied:
            return


def _recorded(found: Search, configuration: Configuration, outcome: Any) -> Trained | str:
    if isinstance(outcome, Failure):
        outcome = str(outcome)
    elif not found.would_answer(outcome.score):
        outcome = outcome._replace(state={})
    found.records.add_trial(configuration, found.blocks_for(configuration), outcome)
    return outcome
