import multiprocessing
import sys
from datetime import timedelta

import pytest
import torch
from torch import distributed, nn
from torch.nn.parallel import DistributedDataParallel

import cocolab
from tests.pruning.students import RECIPE, assert_fits_recipe, assert_same, network, task


def train(model, admm, inputs, labels, steps):
    optimiser = torch.optim.SGD(model.parameters(), 0.05)
    for step in range(1, steps + 1):
        optimiser.zero_grad()
        (nn.functional.cross_entropy(model(inputs), labels) + admm.penalty()).backward()
        optimiser.step()
        if step % 4 == 0:
            admm.update()


def test_two_rounds_by_hand():
    model = nn.Linear(2, 1, bias=False)
    model.weight.data = torch.tensor([[3.0, 4.0]])
    recipe = cocolab.Recipe(layers={"weight": {"pointwise": 2}})
    admm = cocolab.Admm(model, recipe, scheme="unstructured", rho=(1, 4), rounds=3)
    assert admm.penalty().item() == 4.5  # Z = (0, 4)
    assert admm.residual == pytest.approx(3 / 5)

    admm.update()  # rho = 2, U = (3/8, 0)
    admm.penalty().backward()
    assert model.weight.grad.tolist() == [[6.75, 0]]

    model.weight.data[0, 0] = 3.75
    admm.update()  # U brings the first weight back: Z = (4.125, 0), rho = 4, U = (9/64, 1/2)
    assert admm.penalty().item() == 2 * ((9 / 64 - 3 / 8) ** 2 + 4.5**2)
    admm.update()
    assert admm.rho == 4

    admm.finish()
    assert model.weight.tolist() == [[0, 4]]
    assert admm.penalty() == admm.residual == 0


def test_the_penalty_makes_the_hard_prune_harmless():
    model, (inputs, labels) = network(), task()
    admm = cocolab.Admm(model, RECIPE, rho=(0.05, 8), rounds=12)
    assert admm.residual > 0.5
    train(model, admm, inputs, labels, 64)
    assert admm.residual < 0.02
    before = model(inputs)
    admm.finish()
    assert_fits_recipe(model)
    assert torch.dist(model(inputs), before) < 0.05 * before.norm()


def test_planning_leaves_a_training_network_as_it_was():
    model = network().train()
    cocolab.Admm(model, RECIPE, example=task()[0])
    assert model[1].training
    assert_same(model, network())


def test_the_state_carries_a_run_on():
    whole, broken = network(), network()
    train(whole, cocolab.Admm(whole, RECIPE), *task(), 16)
    first = cocolab.Admm(broken, RECIPE)
    second = cocolab.Admm(broken, RECIPE)
    train(broken, first, *task(), 8)
    second.load_state_dict(first.state_dict())
    train(broken, second, *task(), 8)
    assert_same(whole, broken)

    fewer = cocolab.Admm(broken, cocolab.Recipe(layers={"0": None}))
    with pytest.raises(cocolab.Error, match="another network or recipe"):
        fewer.load_state_dict(first.state_dict())


@pytest.mark.parametrize("allocation", ["uniform", "global"])
@pytest.mark.parametrize("scheme", ["pattern", "block", "filter"])
def test_a_resumed_run_keeps_the_patterns_and_rates_of_its_start(allocation, scheme):
    recipe = cocolab.Recipe(connectivity=2, allocation=allocation)
    whole, resumed = network(), network(seed=5)
    resumed[3].weight.data[:, 1:] *= 1e-3  # which asks for other rates
    first, second = (cocolab.Admm(each, recipe, scheme=scheme) for each in (whole, resumed))
    train(whole, first, *task(), 4)
    resumed.load_state_dict(whole.state_dict())
    second.load_state_dict(first.state_dict())
    for model, admm in ((whole, first), (resumed, second)):
        train(model, admm, *task(), 4)
        admm.finish()
    assert_same(whole, resumed)


@pytest.mark.parametrize("state", [3, {}, {"plan": torch.zeros(2)}])
def test_what_is_no_state_is_refused(state):
    with pytest.raises(cocolab.Error, match="what state_dict"):
        cocolab.Admm(network(), RECIPE).load_state_dict(state)


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"rho": 0.1}, r"\(first, last\)"),
        ({"rho": (1, 0.1)}, "first <= last"),
        ({"rounds": 0}, "rounds must"),
        ({"scheme": "blok"}, "'block'"),
        ({"recipe": 3}, "cocolab.Recipe"),
        ({"model": nn.ReLU()}, "no convolution"),
    ],
)
def test_bad_options(options, message):
    with pytest.raises(cocolab.Error, match=message):
        cocolab.Admm(**{"model": network(), "recipe": RECIPE, **options})


def prune_and_retrain(model, inputs, labels):
    admm = cocolab.Admm(model, cocolab.Recipe(layers={"3": {"connectivity": 3}}), rho=(0.1, 5))
    train(model, admm, inputs, labels, 12)
    admm.finish()
    optimiser = torch.optim.SGD(model.parameters(), 0.05, momentum=0.9, weight_decay=0.01)
    with cocolab.hold_zeros(model, optimiser):
        for _ in range(3):
            optimiser.zero_grad()
            nn.functional.cross_entropy(model(inputs), labels).backward()
            optimiser.step()


def one_of_two(rank, folder):
    torch.set_num_threads(1)
    meeting = (folder / "meeting").as_uri()
    distributed.init_process_group("gloo", meeting, timedelta(minutes=2), world_size=2, rank=rank)
    model = network(seed=rank)  # wrapping gives both the first one's weights
    prune_and_retrain(DistributedDataParallel(model), *(part[rank::2] for part in task()))
    torch.save(model.state_dict(), folder / f"{rank}.pt")
    distributed.destroy_process_group()


@pytest.mark.skipif(sys.platform == "win32", reason="Windows has no fork server")
def test_two_processes_prune_as_one_does(tmp_path, monkeypatch):
    monkeypatch.setenv("GLOO_SOCKET_IFNAME", "lo0" if sys.platform == "darwin" else "lo")
    context = multiprocessing.get_context("forkserver")
    context.set_forkserver_preload(["cocolab.pruning", "torch._dynamo"])  # once, as they are slow
    workers = [context.Process(target=one_of_two, args=(r, tmp_path), daemon=True) for r in (0, 1)]
    for worker in workers:
        worker.start()
    alone = network()
    prune_and_retrain(alone, *task())
    for worker in workers:
        worker.join()
    assert [worker.exitcode for worker in workers] == [0, 0]

    first, second = (torch.load(tmp_path / f"{rank}.pt") for rank in (0, 1))
    torch.testing.assert_close(first, second, rtol=0, atol=0)
    torch.testing.assert_close(first, alone.state_dict())
    alone.load_state_dict(first)
    assert_fits_recipe(alone)
