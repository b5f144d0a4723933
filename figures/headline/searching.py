"""Runs `accelerate` once, and keeps its networks, its tables and what it cost."""

import os
import resource
import sys
import threading
import time
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path

import cocolab
from cocolab.support.files import make_folder
from figures.headline.network import CALIBRATED_ON, Network, read_json, write_json

SECONDS_BETWEEN_NOTES = 5


def search(network: Network, drop: float) -> None:
    folder = network.search_folder(drop)
    if (folder / "result.json").exists():
        print(f"This search is done. Delete {network.folder} to make it anew.")
        return
    make_folder(folder)
    for stale in folder.glob("*.logits"):
        stale.unlink()
    # A cache of its own, so that the time is that of a first call. Later drops share it.
    os.environ["COCOLAB_CACHE"] = str(cache := network.folder.absolute() / "cache")
    cost = read_json(folder / "cost.json") or {"had_head_start": cache.exists()}
    data = network.dataset(CALIBRATED_ON).unlabelled()
    with counting(cost, folder / "cost.json"):
        result = cocolab.accelerate(network.model, network.example, data, drop=drop, threads=1)
    print(result)

    result.compiled.save(folder / "chosen.coco")
    for name, unpruned in ("dense", result.dense), ("rounded", result.rounded):
        (folder / f"{name}.coco").unlink(missing_ok=True)
        if unpruned and drop == 1:
            unpruned.save(folder / f"{name}.coco")
    result.choice.save(folder / "choice.json")
    result.layers.to_csv(folder / "layers.csv", index=False)
    result.plot().savefig(folder / "front.png", dpi=130)
    front = result.front[["latency_ms", "speed_up", "loss", "checked", "chosen"]]
    found = {"drop": drop, "loss": result.loss._asdict(), "notes": result.notes}
    write_json(folder / "result.json", found | cost | {"front": front.to_dict("records")})


@contextmanager
def counting(cost: dict[str, float], path: Path) -> Iterator[None]:
    """Add to the cost, and note it now and then, so that a search that is killed counts too."""
    before, wall, cores = dict(cost), time.perf_counter(), time.process_time()
    is_over = threading.Event()

    def note() -> None:
        peak = resource.getrusage(resource.RUSAGE_SELF).ru_maxrss
        gigabytes = peak / (1e9 if sys.platform == "darwin" else 1e9 / 1024)
        cost["gigabytes"] = max(before.get("gigabytes", 0), gigabytes)
        cost["seconds"] = before.get("seconds", 0) + time.perf_counter() - wall
        cost["core_seconds"] = before.get("core_seconds", 0) + time.process_time() - cores
        write_json(path, cost)

    def keep_noting() -> None:
        while not is_over.wait(SECONDS_BETWEEN_NOTES):
            note()

    note()
    (thread := threading.Thread(target=keep_noting)).start()
    try:
        yield
    finally:
        is_over.set()
        thread.join()
        note()
