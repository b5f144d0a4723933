import json

import pytest
from gymnasium.utils.env_checker import check_env

import cocolab
from cocolab import mlgo
from tests.mlgo.programs import beatable, calling, crowded, unit_of

IDLE = unit_of("define void @f() { ret void }", "idle")


def finish(env, choose, **reset):
    (observation, info), steps = env.reset(**reset), []
    while True:
        steps.append((observation.tolist(), choose(info)))
        observation, reward, ended, cut, info = env.step(steps[-1][1])
        if ended or cut:
            return steps, reward, info
        assert reward == 0


@pytest.mark.parametrize(
    ("kind", "program"), [(mlgo.InliningEnv, calling), (mlgo.EvictionEnv, crowded)]
)
def test_gymnasium_accepts_it(kind, program):
    with kind([program(0)[0], program(1)[0], IDLE, unit_of("nonsense")]) as env:
        check_env(env, skip_render_check=True)


def test_the_reward_is_the_share_of_bytes_saved_and_all_is_logged(tmp_path):
    with mlgo.InliningEnv([beatable(0), beatable(1)], log=tmp_path / "log") as env:
        options = {"module": "once-1"}
        assert finish(env, lambda info: info["heuristic"], options=options)[1] == 0
        steps, reward, info = finish(env, lambda _: 1, options=options)
    assert info["llvm_cost"] == mlgo.compile_file(beatable(1), policy="llvm").size
    assert reward == pytest.approx(1 - info["cost"] / info["llvm_cost"]) and reward > 0
    _, logged = map(json.loads, (tmp_path / "log").read_text().splitlines())
    assert list(zip(logged["states"], logged["actions"], strict=True)) == steps
    assert (logged["module"], logged["reward"]) == ("once-1", reward)
    assert logged["states"][0][logged["features"].index("callee_users")] == 2


def test_an_illegal_action_is_replaced_and_said_to_be():
    with mlgo.EvictionEnv(crowded(0)[0]) as env:
        env.reset()
        assert env.step(env.action_masks().argmin())[4]["replaced"]
        assert not env.step(env.action_masks().argmax())[4]["replaced"]


def test_a_crash_truncates_one_episode():
    with mlgo.InliningEnv(beatable(0)) as env:
        env.reset()
        env._compilation._llvm.child.kill()
        _, reward, ended, cut, info = env.step(0)
        assert (reward, ended, cut) == (-1, False, True) and "Killed" in info["error"]
        with pytest.raises(cocolab.Error, match="reset"):
            env.step(0)
        assert finish(env, lambda _: 0)[1] == 0


def test_a_corpus_with_no_question_is_refused():
    with pytest.raises(cocolab.Error, match="raises a question"):
        mlgo.InliningEnv(IDLE)
