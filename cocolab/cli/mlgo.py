"""`cocolab mlgo`. Only `train` may import torch."""

from enum import StrEnum
from pathlib import Path
from typing import Annotated

import typer
from typer import Argument, Option

from cocolab import mlgo
from cocolab.cli import arguments as option
from cocolab.cli import console, mlgo_tables
from cocolab.cli.compiler_line import read_line
from cocolab.explore.crews import connected
from cocolab.files import write_whole
from cocolab.mlgo.corpus.index import read_index
from cocolab.mlgo.corpus.source_files import language_of
from cocolab.mlgo.episodes import EVICTION, INLINING

app = typer.Typer(
    help="Compile with learned inlining or register allocation in LLVM, and train the policies.",
    add_completion=False,
    no_args_is_help=True,
    pretty_exceptions_enable=False,
)


class Goal(StrEnum):
    size = "size"
    speed = "speed"


Problem = Annotated[str, Argument(help="'inlining' or 'eviction'.")]
Corpus = Annotated[
    list[Path] | None,
    Argument(
        help="Built corpora, compile_commands.json, source files or folders of them. "
        "By default, cocolab's own kernels and some Numba code."
    ),
]
Search = Annotated[int, Option(help="Compilations to spend on bettering a module's decisions.")]
Jobs = Annotated[int | None, Option(help="Compilations at once. By default, one for each core.")]

_DECIDERS = {"policy": "the policy", "search": "a search from the policy", "llvm": "LLVM"}


@app.command(context_settings={"ignore_unknown_options": True})
def compile(
    context: typer.Context,
    words: Annotated[
        list[str],
        Argument(
            metavar="FILE",
            help="C, C++, .ll or .bc, with -o OUT.o and flags for clang such as -I, -D and -std. "
            "Without -o, NAME.c gives NAME.o here.",
        ),
    ],
    goal: Annotated[
        Goal | None,
        Option(
            "--for",
            case_sensitive=False,
            help="Size is -Oz with learned inlining, and speed is -O2 with learned eviction. "
            "By default, what the policy file is for, or else size.",
        ),
    ] = None,
    policy: Annotated[str, Option(help="'learned', 'llvm' or a policy file.")] = "learned",
    keep_smaller: Annotated[
        bool, Option("--keep-smaller", help="Also let LLVM decide, and keep what costs less.")
    ] = False,
    search: Search = 0,
) -> None:
    """Compile one file to object code. It can stand for `cc -c` in a Makefile."""
    own = [name for each in context.command.params for name in each.opts if name.startswith("--")]
    source, output, flags = read_line(words, own)
    files = _policy_files(policy)
    option.require_writable(output, source, *files)
    if flags and language_of(source) == "IR":
        console.complain("Warning", f"{source} needs no clang, so {' '.join(flags)} is ignored.")
    if goal is None:
        problem = mlgo.load_policy(policy).problem if files else INLINING
    else:
        problem = INLINING if goal is Goal.size else EVICTION
    made = mlgo.compile_file(
        source,
        problem=problem,
        policy=policy,
        keep_smaller=keep_smaller,
        search=search,
        flags=flags,
    )
    made.save(output)
    console.say(f"{output}: {made.size:,} bytes of code, {problem} by {_DECIDERS[made.decided_by]}")


@app.command()
def corpus(
    folder: Annotated[Path, Argument(help="Where to build it.")],
    projects: Annotated[str | None, Option(help="Names between commas. By default, all.")] = None,
    jobs: Jobs = None,
) -> None:
    """Download public C and C++ libraries, and compile them. Run it again to resume."""
    names = None if projects is None else projects.lower().replace(",", " ").split()
    built = mlgo.build_corpus(folder, projects=names, jobs=jobs)
    mlgo_tables.show_corpus(built, read_index(built))


@app.command()
def train(
    problem: Problem,
    folder: Annotated[Path, Option(help="For the policy and its checkpoint.")],
    corpus: Corpus = None,
    method: Annotated[str, Option(help="'flips', 'ppo' or 'es'.")] = "flips",
    rounds: Annotated[int, Option(help="In all. Raise it to take a run further.")] = 20,
    modules: Annotated[int, Option(help="Drawn for each round.")] = 16,
    start: Annotated[
        str | None, Option(help="'learned' or a policy file, in place of imitating LLVM.")
    ] = None,
    validation: Annotated[
        list[Path] | None,
        Option(help="Code to choose the best round on. Repeatable. By default, that split."),
    ] = None,
    validate_every: Annotated[int, Option(help="So many rounds.")] = 5,
    seed: int = 0,
    timeout: Annotated[float, Option(help="Seconds that LLVM may spend on a module.")] = 120,
    jobs: Jobs = None,
    scheduler: option.Scheduler = None,
    workers: option.Workers = None,
) -> None:
    """Imitate LLVM's heuristic, and then improve on it. Run it again to resume."""
    from cocolab.mlgo.training import POLICY_FILE

    log = mlgo_tables.RoundLog(rounds)
    with connected(scheduler, workers) as client:
        training = mlgo.train(
            problem.lower(),
            corpus or None,
            method=method.lower(),
            rounds=rounds,
            modules=modules,
            start=start,
            validation=validation or None,
            validate_every=validate_every,
            folder=folder,
            seed=seed,
            timeout=timeout,
            jobs=jobs,
            client=client,
            report=lambda so_far: log.show_latest(so_far.history),
        )
    log.show_outcome(training.history, folder / POLICY_FILE)


@app.command()
def evaluate(
    problem: Problem,
    corpus: Corpus = None,
    split: Annotated[
        str | None, Option(help="'train', 'validation', 'test' or 'later'. By default, all.")
    ] = None,
    policy: Annotated[str, Option(help="'learned' or a policy file.")] = "learned",
    search: Search = 0,
    csv: Annotated[Path | None, Option(help="Also write every figure to this file.")] = None,
    jobs: Jobs = None,
    scheduler: option.Scheduler = None,
    workers: option.Workers = None,
) -> None:
    """Compare a policy with LLVM's heuristic, project by project."""
    option.require_writable(csv, *(corpus or ()), *_policy_files(policy))
    with connected(scheduler, workers) as client:
        results = mlgo.evaluate(
            problem.lower(),
            corpus or None,
            policy=policy,
            split=split and split.lower(),
            search=search,
            jobs=jobs,
            client=client,
        )
    mlgo_tables.show_comparison(problem.lower(), results)
    if csv is not None:
        write_whole(csv, results.to_csv(index=False).encode(errors="replace"))
        console.say(f"Saved {csv}.")


def _policy_files(policy: str) -> list[Path]:
    return [] if policy.lower() in ("learned", "llvm") else [Path(policy)]
