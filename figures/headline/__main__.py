"""Print what `accelerate` makes of five trained networks, beside their rivals.

    python -m figures.headline prepare [NETWORK ...]
    python -m figures.headline search NETWORK [--drop 1]
    python -m figures.headline table [NETWORK ...] [--race-again]

`search` calls `accelerate` on imagenet-sample, with no labels. `table` scores what the searches
chose on imagenet-nips17, and races it on 1 and 2 threads. `prepare` does beforehand what needs no
search: it converts the network for the rivals, and scores the dense one and the rivals' int8.
Each step keeps its results in `--folder`, and goes on from them. Delete what should be made anew.
"""

import argparse
from pathlib import Path

import torch

from cocolab.tuning.records import without_records
from figures.headline.network import GOALS, Network
from figures.headline.racing import prepare, raced
from figures.headline.searching import search
from figures.headline.tables import print_tables


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("step", choices=("prepare", "search", "table"))
    parser.add_argument("networks", nargs="*", metavar="NETWORK", help=", ".join(GOALS))
    parser.add_argument("--folder", type=Path, default=Path("build/headline"))
    parser.add_argument("--drop", type=float, default=1, help="in points of top-1")
    parser.add_argument("--rounds", type=int, default=7)
    parser.add_argument("--race-again", action="store_true", help="time anew, keeping the scores")
    parser.add_argument("--scored", default="imagenet-nips17", help="another, for a rehearsal")
    parser.add_argument("--pictures", type=int, default=1000, help="how many to score")
    given = parser.parse_args()
    if unknown := set(given.networks) - set(GOALS):
        parser.error(f"there is no network {min(unknown)!r}")
    if given.step == "search" and len(given.networks) != 1:
        parser.error("a search takes one network, as its peak memory is that of the process")
    # One at a time, as each holds its weights and its pictures.
    networks = (
        Network(name, given.folder / name, given.scored, given.pictures)
        for name in given.networks or GOALS
    )
    if given.step == "search":
        search(next(networks), given.drop)
        return
    with torch.no_grad():
        if given.step == "prepare":
            for network in networks:
                prepare(network)
            return
        rows = [raced(network, given.rounds, again=given.race_again) for network in networks]
    print_tables([row for row in rows if row], given.scored, given.pictures)


if __name__ == "__main__":
    with without_records():
        main()
