"""The store of records, timing by turns, the bounded cache and the pools that need no cluster."""

import time

import pytest

from cocolab.errors import CocolabWarning
from cocolab.measure.timing import by_turns
from cocolab.support.caching import cached
from cocolab.support.pool import Workers
from cocolab.support.progress import listening
from cocolab.support.records import RecordStore


def test_a_record_is_read_only_whole_and_in_its_own_version(tmp_path):
    store, path = RecordStore(1, "{1}".format), tmp_path / "new" / "record.json"
    assert store.read(path, dict) is None
    assert store.write(path, {"ms": 2}) and path.read_text() == '{"version": 1, "ms": 2}'
    assert store.read(path, lambda record: record["ms"]) == 2
    for text, reason in [('{"version": 2}', "version 2, not 1"), ("{}", "lacks"), ("{", "Expect")]:
        path.write_text(text)
        with pytest.warns(CocolabWarning, match=reason):
            assert store.read(path, dict) is None
    with pytest.warns(CocolabWarning, match="not saved"):
        assert not store.write(path / "below a file", {})


def test_turns_alternate_and_tell_a_listener_to_keep_quiet():
    ticks, heard = iter(range(6)), []
    with listening(heard.append):
        times = by_turns({"a": ticks, "b": ticks}, next, 3, alternate=True)
    assert times == {"a": [0, 3, 4], "b": [1, 2, 5]}
    assert [progress.is_timing for progress in heard if progress] == [True] * 3


def test_a_cache_keeps_what_was_used_last():
    cache, made = {}, []
    for key in "abacab":
        cached(cache, key, lambda key=key: made.append(key), size=2)
    assert made == list("abcb") and list(cache) == list("ab")


def test_workers_keep_the_order_and_go_on_only_past_tolerated_errors():
    def inverse(number):
        time.sleep(number / 200)
        return 1 / number

    workers = Workers(2, None, tolerated=ZeroDivisionError)
    assert workers.map("Dividing", inverse, [(4,), (0,), (1,)]) == [0.25, None, 1]
    assert list(map(type, workers.failures)) == [ZeroDivisionError]
    with pytest.raises(TypeError):
        workers.map("Dividing", inverse, [("one",)])
