"""What a search has finished, on disk: each block and each trial under all that it depends on."""

import contextlib
import json
import warnings
from collections.abc import Sequence
from pathlib import Path
from typing import Any

import safetensors.torch
import torch

from cocolab.errors import CocolabWarning, FileError
from cocolab.explore.study.fingerprint import hardware
from cocolab.explore.wootz.network import State
from cocolab.explore.wootz.space import Block, Configuration
from cocolab.explore.wootz.training import Trained, WootzTrainer
from cocolab.pruning import Recipe
from cocolab.support.digests import digest_of, package_digest
from cocolab.support.files import cache_folder, results_folder, write_whole

VERSION = 1  # of the files
_SECONDS = "seconds of training"  # among a block's tensors


class Records:
    """It also scores the dense network, which shows a change in a file that the metric reads."""

    def __init__(self, shop: WootzTrainer) -> None:
        network, software = shop.network, [package_digest(), str(torch.__version__)]
        self._network = digest_of([software, repr(network.nodes), network.dense])
        shared = [self._network, sorted(network.trainable), shop.training[0]]
        teaching = digest_of([*shared, repr((shop.batch_size, shop.seed, shop.threads))])
        self._pretraining = digest_of([teaching, repr(shop.pretraining)])
        scoring = digest_of([shop.training[1], shop.validation, shop.loss, shop.metric])
        self.dense_score = shop.dense_score()  # after the digest, as a metric may keep state
        self._tuning = digest_of([teaching, repr(shop.tuning), scoring, self.dense_score])

    def block(self, block: Block) -> Trained | None:
        state = _tensors(self._block_path(block))
        return None if state is None else Trained(state, float(state.pop(_SECONDS)))

    def add_block(self, block: Block, trained: Trained) -> None:
        seconds = torch.tensor(trained.seconds, dtype=torch.float64)
        _write(self._block_path(block), safetensors.torch.save(trained.state | {_SECONDS: seconds}))

    def trial(self, configuration: Configuration, blocks: Sequence[Block]) -> Trained | None:
        """Without its weights. One that failed is tried again, as the cause may have passed."""
        with contextlib.suppress(OSError, ValueError, KeyError, TypeError):
            saved = json.loads(self._trial_path(configuration, blocks).read_bytes())
            return Trained({}, *(float(saved[name]) for name in Trained._fields[1:]))
        return None

    def add_trial(
        self, configuration: Configuration, blocks: Sequence[Block], outcome: Trained | str
    ) -> None:
        """`outcome` is a result, with weights if they are to be kept, or why there is none."""
        path = self._trial_path(configuration, blocks)
        saved: dict[str, Any] = {"version": VERSION, "configuration": _plain(configuration)}
        if isinstance(outcome, str):
            saved["error"] = outcome
        else:
            saved |= dict(zip(Trained._fields[1:], outcome[1:], strict=True))
            if outcome.state:
                _write(path.with_suffix(".safetensors"), safetensors.torch.save(outcome.state))
        _write(path, json.dumps(saved).encode())

    def weights(self, configuration: Configuration, blocks: Sequence[Block]) -> State | None:
        return _tensors(self._trial_path(configuration, blocks).with_suffix(".safetensors"))

    def latencies(self, configurations: Sequence[Configuration], flags: Any) -> list[float] | None:
        with contextlib.suppress(OSError, ValueError, KeyError, TypeError):
            saved = json.loads(self._latencies_path(configurations, flags).read_bytes())
            return list(map(float, saved["latency_ms"]))
        return None

    def add_latencies(
        self, configurations: Sequence[Configuration], flags: Any, latencies: list[float]
    ) -> None:
        text = json.dumps({"version": VERSION, "latency_ms": latencies})
        _write(self._latencies_path(configurations, flags), text.encode())

    def _block_path(self, block: Block) -> Path:
        return (
            cache_folder("blocks")
            / f"{digest_of([self._pretraining, repr(_plain(block))])}.safetensors"
        )

    def _trial_path(self, configuration: Configuration, blocks: Sequence[Block]) -> Path:
        parts = [_plain(configuration), sorted(self._block_path(block).name for block in blocks)]
        return (
            results_folder() / f"search-{self._tuning}" / f"trial-{digest_of([repr(parts)])}.json"
        )

    def _latencies_path(self, configurations: Sequence[Configuration], flags: Any) -> Path:
        name = digest_of([self._network, repr([_plain(configurations), flags]), *hardware()])
        return results_folder() / f"search-{self._tuning}" / f"latencies-{name}.json"


def _plain(value: Any) -> Any:
    """As lists, which JSON can hold, and whose text keeps neighbouring numbers apart."""
    if isinstance(value, Recipe):
        return value.to_json()
    return list(map(_plain, value)) if isinstance(value, list | tuple) else value


def _tensors(path: Path) -> State | None:
    """A damaged file counts as missing."""
    with contextlib.suppress(OSError, safetensors.SafetensorError):
        return safetensors.torch.load(path.read_bytes())
    return None


def _write(path: Path, contents: bytes) -> None:
    with contextlib.suppress(OSError):
        path.parent.mkdir(parents=True, exist_ok=True)
    try:
        write_whole(path, contents)
    except FileError as error:
        warnings.warn(f"A result was not saved. {error}", CocolabWarning, stacklevel=2)
