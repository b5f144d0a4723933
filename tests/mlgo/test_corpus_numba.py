"""Corpora from Numba functions, and the embedded one."""

import threading
from dataclasses import replace

import llvmlite.binding as llvm
import numba
import numpy as np
import pytest
from numba.extending import overload

from cocolab.errors import CocolabWarning, InputError
from cocolab.kernels.targets import TARGET_NAMES, target_named
from cocolab.mlgo.corpus import Unit, embedded, kernel_samples, load_corpus, numba_samples


def definitions(unit):
    return [f for f in llvm.parse_bitcode(unit.code).functions if not f.is_declaration]


def calls_its_helper(unit):
    lines = str(llvm.parse_bitcode(unit.code)).splitlines()
    return any(" call " in line and "halve" in line for line in lines)


def test_numba_functions_are_taken_before_their_calls_are_inlined():
    @numba.njit
    def halve(x):
        return x / 2

    @numba.njit(["(int64,)", "(float32,)"])
    def quarter(x):
        return halve(halve(x))

    @numba.cfunc("float64(float64)")
    def callback(x):
        return halve(x) + 1

    units = load_corpus([quarter, callback])
    assert [unit.name for unit in units] == ["quarter(int64)", "quarter(float32)", "callback"]
    assert all(map(calls_its_helper, units))


def test_a_function_that_cannot_leave_this_process_is_taken_as_it_is():
    lock = threading.Lock()

    def unpicklable():
        return lock

    overload(unpicklable)(lambda: lambda: 1)
    function = numba.njit("()")(lambda: unpicklable())
    with pytest.warns(CocolabWarning, match="as Numba optimised it"):
        (unit,) = load_corpus(function)
    assert definitions(unit)


def test_a_function_needs_a_signature():
    with pytest.raises(InputError, match="Call it, or give njit a signature"):
        load_corpus(numba.njit(lambda x: x))


def test_the_embedded_corpus_has_kernels_for_this_machine_and_numba_code_to_inline():
    units, host = load_corpus(), target_named("host")
    kernels = [unit for unit in units if unit.project == "kernels"]
    assert len({unit.code for unit in kernels}) == 20 and len(units) == 30
    assert {(u.optimised, u.cpu, u.features) for u in kernels} == {(True, host.cpu, host.features)}
    for unit in units[20:]:
        functions = definitions(unit)
        attributes = [b" ".join(function.attributes).split() for function in functions]
        assert all({b"minsize", b"optsize"} <= set(each) for each in attributes)
        assert not any({b"noinline", b"optnone"} & set(each) for each in attributes)
        linkages = [function.linkage.name for function in functions]
        assert linkages.count("external") == 1 < len(linkages), unit.name


@pytest.mark.parametrize("name", TARGET_NAMES[1:])
def test_no_sample_kernel_repeats_another_on_any_target(name):
    assert len(set(kernel_samples._kernels(target_named(name)).values())) == 20


def test_the_embedded_corpus_is_made_again_only_if_damaged_or_for_another_cpu(
    tmp_path, monkeypatch
):
    made = []

    def kernel_units(target):
        made.append(target.cpu)
        return [Unit("kernels", "one", "kernel", b"code", cpu=target.cpu, optimised=True)]

    monkeypatch.setenv("COCOLAB_CACHE", str(tmp_path))
    monkeypatch.setattr(embedded, "SIGNATURES", {})
    monkeypatch.setattr(embedded, "kernel_units", kernel_units)
    first = load_corpus()
    assert load_corpus() == first and len(made) == 1
    (cached,) = tmp_path.glob("corpus/*.zip")
    cached.write_bytes(cached.read_bytes()[:-30])
    assert load_corpus() == first and len(made) == 2
    other = replace(target_named("host"), cpu="other")
    monkeypatch.setattr(embedded, "target_named", lambda name: other)
    assert load_corpus()[0].cpu == "other"


def test_the_samples_do_what_their_names_say():
    assert numba_samples.primes_below.py_func(12) == [11, 7, 5, 3, 2]
    assert numba_samples.edit_distance.py_func(b"kitten", b"sitting") == 3
    assert numba_samples.commonest.py_func(np.array([1, 4, 2, 4])) == 4
