"""A corpus and a log of episodes in the first version of their formats."""

import json
import shutil
from pathlib import Path

from cocolab import mlgo

FORMATS = Path(__file__).parents[1] / "formats"
CORPUS, LOG = FORMATS / "mlgo-corpus-version-1", FORMATS / "mlgo-log-version-1.jsonl"


def test_a_corpus_of_version_1_opens_whole():
    code = (CORPUS / "tiny" / "a.c.bc").read_bytes()
    assert mlgo.load_corpus(CORPUS) == [mlgo.Unit("tiny", "a.c", "C", code, "test")]


def test_a_log_of_version_1_is_kept_and_goes_on_in_the_same_form(tmp_path):
    log = Path(shutil.copy(LOG, tmp_path))
    with mlgo.InliningEnv(mlgo.load_corpus(CORPUS), log=log) as env:
        env.reset(seed=0)
        while not env.step(1)[2]:
            pass
    assert log.read_bytes().startswith(LOG.read_bytes())
    old, new = map(json.loads, log.read_text().splitlines())
    assert list(new) == list(old)
    # The states and costs are LLVM's, and change with its version.
    assert all(new[key] == old[key] for key in ("version", "project", "module", "actions"))
