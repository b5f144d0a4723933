"""Random programs as LLVM IR, each with a twin in Python."""

import ctypes
import operator
import random
from functools import cache

from cocolab.kernels.jit.object_files import loaded
from cocolab.kernels.targets import target_named
from cocolab.mlgo import Unit

OPERATORS = {"add": operator.add, "mul": operator.mul, "xor": operator.xor, "sub": operator.sub}
WORD = 2**64


def unit_of(text, name="program", project="tests"):
    return Unit(project, name, "IR", text.encode())


def calling(seed, functions=14, project="tests"):
    """Functions of every linkage that call earlier ones. `main(x, y)` calls the last few."""
    rng, bodies, lines = random.Random(seed), [], []
    for number in range(functions + 1):
        is_main, steps = number == functions, []
        callees = (
            range(number - 4, number) if is_main else rng.sample(range(number), min(number, 2))
        )
        for kind in [*callees, *rng.choices(list(OPERATORS), k=rng.choice([1, 3, 8]))]:
            steps.append((kind, len(steps) + 1, rng.randrange(len(steps) + 1)))
        bodies.append(steps)
        linkage = "" if is_main else rng.choice(["internal", "linkonce_odr", "dso_local"])
        name = "main" if is_main else f"f{number}"
        lines.append(f"define {linkage} i64 @{name}(i64 %v0, i64 %v1) minsize optsize nounwind {{")
        for result, (kind, a, b) in enumerate(steps, 2):
            plain, call = f"{kind} i64 %v{a}, %v{b}", f"call i64 @f{kind}(i64 %v{a}, i64 %v{b})"
            lines.append(f"  %v{result} = {plain if kind in OPERATORS else call}")
        lines += [f"  %r = add i64 %v{len(steps) + 1}, {rng.randrange(1, 999)}", "  ret i64 %r }"]
        steps.append(int(lines[-2].split()[-1]))

    @cache
    def twin(*values, number=functions):
        *steps, constant = bodies[number]
        for kind, a, b in steps:
            pair = values[a], values[b]
            result = OPERATORS[kind](*pair) if kind in OPERATORS else twin(*pair, number=kind)
            values = (*values, result % WORD)
        return (values[-1] + constant) % WORD

    return unit_of("\n".join(lines), f"calls-{seed}", project), twin


def crowded(seed, values=36, project="tests"):
    """`main(x, n)` is a loop of n rounds that carries more values than there are registers."""
    rng = random.Random(seed)
    partners = [rng.sample(range(values), 2) for _ in range(values)]
    lines = ["define i64 @main(i64 %x, i64 %n) nounwind {", "entry:", "br label %loop", "loop:"]
    lines.append("%i = phi i64 [0, %entry], [%next, %loop]")
    lines += [f"%a{k} = phi i64 [{k or '%x'}, %entry], [%b{k}, %loop]" for k in range(values)]
    for k, (one, other) in enumerate(partners):
        lines += [f"%m{k} = mul i64 %a{k}, %a{one}", f"%x{k} = xor i64 %m{k}, %a{other}"]
        lines.append(f"%b{k} = add i64 %x{k}, {f'%b{k - 1}' if k else '%i'}")
    lines += ["%next = add i64 %i, 1", "%more = icmp ult i64 %next, %n"]
    lines += ["br i1 %more, label %loop, label %done", "done:", f"ret i64 %b{values - 1} }}"]

    def twin(x, rounds):
        old = [x, *range(1, values)]
        for i in range(rounds):
            new = [i]
            for k, (one, other) in enumerate(partners):
                new.append((((old[k] * old[one]) ^ old[other]) + new[-1]) % WORD)
            old = new[1:]
        return old[-1]

    return unit_of("\n".join(lines), f"loop-{seed}", project), twin


def beatable(seed, project="tests"):
    """Inline functions that are called once. LLVM keeps them, and inlining any of them gains."""
    rng, lines = random.Random(seed), ["declare i64 @outside(i64)"]
    for number in range(12):
        steps = rng.randrange(3, 7)
        lines.append(f"define linkonce_odr i64 @once{number}(i64 %v0) minsize optsize nounwind {{")
        lines += [f"%v{k + 1} = call i64 @outside(i64 %v{k})" for k in range(steps)]
        lines += [f"%r = add i64 %v{steps}, {number + 1}", "ret i64 %r }"]
        lines.append(f"define i64 @user{number}(i64 %x) minsize optsize nounwind {{")
        lines += [f"%a = call i64 @once{number}(i64 %x)", "%b = xor i64 %a, 5", "ret i64 %b }"]
    return unit_of("\n".join(lines), f"once-{seed}", project)


def run(object_code, *arguments):
    routine = loaded(object_code, "main", target_named("host"))
    return ctypes.CFUNCTYPE(*[ctypes.c_uint64] * 3)(routine.address)(*arguments)
