"""A policy's machine code against its twin in torch, and its file."""

import json
import pickle
from pathlib import Path

import numpy as np
import pytest
import safetensors.numpy
import torch

import cocolab
from cocolab import mlgo
from cocolab.mlgo.episodes import EVICTION, INLINING, PROBLEMS, play
from cocolab.mlgo.heuristics import heuristic
from cocolab.mlgo.inputs import encoded, scored_slots
from cocolab.mlgo.learning.gradients import Minibatch, log_probabilities
from cocolab.mlgo.policy import FORMAT, inputs_of, untrained
from tests.mlgo.programs import calling, crowded

FORMATS = Path(__file__).parents[1] / "formats"


def questions_of(problem):
    return play(problem, (calling if problem == INLINING else crowded)(0)[0], heuristic).questions


@pytest.mark.parametrize("problem", PROBLEMS)
def test_the_machine_code_scores_as_torch_does(problem):
    policy, questions = untrained(problem, seed=3), questions_of(problem)
    seen = np.frombuffer(b"".join(q.raw for q in questions), questions[0].layout).copy()
    if problem == EVICTION:
        seen["use_def_density"][::2, 32] = np.nan
    questions = [q._replace(raw=each.tobytes()) for q, each in zip(questions, seen, strict=True)]
    rows, scored = encoded(seen, inputs_of(policy)), scored_slots(seen)
    batch = Minibatch(torch.from_numpy(rows), torch.from_numpy(scored), *[None] * 4)
    expected = log_probabilities(policy, torch.tensor(policy.weights), batch).exp()
    scores = torch.from_numpy(np.stack([policy.scores(question) for question in questions]))
    torch.testing.assert_close(scores.softmax(1), expected)
    assert [policy(question) for question in questions] == scores.argmax(1).tolist()


def test_even_weights_that_overflow_give_a_legal_answer():
    policy = untrained(EVICTION)
    policy = policy.with_weights(policy.weights * 1e30)
    assert all(policy(question) in question.legal for question in questions_of(EVICTION))


@pytest.mark.parametrize("problem", PROBLEMS)
def test_a_policy_survives_its_file_and_pickling(problem, tmp_path):
    policy, question = untrained(problem), questions_of(problem)[0]
    policy.save(tmp_path / "p")
    for twin in (mlgo.load_policy(tmp_path / "p"), pickle.loads(pickle.dumps(policy))):
        assert twin.problem == problem
        assert twin.scores(question).tolist() == policy.scores(question).tolist()


def test_version_1_opens_and_decides_as_it_did():
    policy = mlgo.load_policy(FORMATS / "policy-version-1.safetensors")
    # Its one input is (users - 2.5) / (|users - 2.5| + 0.5), and its score is 1 less twice that.
    for question in questions_of(INLINING):
        users = question.features["callee_users"] - 2.5
        assert policy.scores(question)[1] == pytest.approx(
            1 - 2 * users / (abs(users) + 0.5), abs=1e-6
        )


@pytest.mark.parametrize(
    ("changes", "weights", "message"),
    [
        ({"version": 2}, 2, "newer cocolab"),
        ({}, 3, "needs 2 finite weights"),
        ({"hidden": [10**9]}, 2, "at most"),
        ({"inputs": [["callee_users", 0, 0, ""]]}, 2, "not well formed"),
        ({"inputs": [["wisdom", 1, 0, ""]]}, 2, "reads 'wisdom'"),
        ({"problem": "eviction", "inputs": [["mask", 1, 0, ""]]}, 2, "is for eviction"),
    ],
)
def test_a_bad_file_is_refused(tmp_path, changes, weights, message):
    shape = {"problem": INLINING, "inputs": [["callee_users", 1, 0, ""]], "hidden": []}
    notes = {FORMAT: json.dumps({"version": 1} | shape | changes)}
    safetensors.numpy.save_file({"weights": np.ones(weights, "f")}, tmp_path / "p", notes)
    with pytest.raises(cocolab.Error, match=message):
        mlgo.compile_file(calling(0)[0], policy=tmp_path / "p")


def test_a_file_of_another_kind_is_refused(tmp_path):
    (tmp_path / "text").write_text("hello")
    for path in (tmp_path / "text", FORMATS / "version-1.safetensors"):
        with pytest.raises(cocolab.Error, match="cannot be read as a policy"):
            mlgo.load_policy(path)
