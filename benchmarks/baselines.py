"""Today's practice on the kernels of detection.py: the faults that each way finds, and the sound kernels it blames.

Every way gets the same float64 reference, and for a selection the same check, which allows ties. None gets guards,
poisoned outputs or reruns. The arguments, if any, name the ways to run. Each kernel's own line goes to stderr.
"""

import random
import sys
from collections.abc import Callable, Iterable, Iterator
from concurrent.futures import ProcessPoolExecutor
from itertools import chain, islice

import numpy as np
from common import JOBS, benchmark, table
from hypothesis import HealthCheck, Phase, given, seed, settings
from hypothesis import strategies as st
from naive import naive

from tilefuzz.core.case import Case
from tilefuzz.core.errors import Unsupported
from tilefuzz.core.formats import Array, decoded, format_of
from tilefuzz.core.space import Space
from tilefuzz.fuzz.execute.checks import DEAD, CaseCalls, run_all_checks
from tilefuzz.fuzz.execute.executor import Executor, open_executors
from tilefuzz.fuzz.execute.hosts import Hosts
from tilefuzz.fuzz.execute.prepared import Fill, PreparedCase
from tilefuzz.oracles.selection import Selection
from tilefuzz.strategies.sampling.stream import stream
from tilefuzz.targets.runner import Limits

# A sound kernel gets fewer cases, which can only flatter a way.
CASES, SOUND_CASES = 2000, 200
# And no way may touch more elements than tilefuzz's average case does, times its cases.
WORK_FOR_A_CASE = 200_000
AS_BUILT = DEAD.fill(Fill.POISON)
# What a test that fills its tensors with randn and draws a table with randperm has.
ORDINARY = {"values": "normal", "poison": "noise", "table": "shuffled"}
ROUND = (16, 64, 128, 256, 512, 1024)
# torch.testing.assert_close's rtol and atol. It compares other dtypes exactly.
DEFAULT_TOLERANCES = {"float16": (1e-3, 1e-5), "bfloat16": (1.6e-2, 1e-5), "float32": (1.3e-6, 1e-5)}


def drawn(space: Space, choose: Callable, size: Callable) -> Case | None:
    values = {}
    for name, field in space.fields.items():
        domain = space.domains[name]
        if name in ORDINARY and ORDINARY[name] in domain:
            values[name] = ORDINARY[name]
        elif name == "seed":
            values[name] = choose(range(2**31))
        elif not field.usual or len(domain.numbers) <= 16:
            values[name] = choose(list(domain))
        elif field.per:
            count = values[field.per] if isinstance(field.per, str) else field.per
            values[name] = size(field, domain, count, values.get(field.within))
        else:
            values[name] = choose([*domain.named, *size(field, domain, 1, None)])
    case = space.nearest_valid(values)
    return case if case and space.op.cost(case) <= space.budget.ceiling else None


def grid(space: Space) -> Iterator[Case | None]:
    """Points of the product of each size's popular values, in a fixed order. Lengths are equal, and groups even."""
    rng = random.Random(0)

    def size(field, domain, count, total):
        popular = field.popular or [each for each in (1, 2, 4, *ROUND) if field.usual / 4 <= each <= 20 * field.usual]
        return [total // count if total else domain.clamp(rng.choice(popular))] * count

    return (drawn(space, rng.choice, size) for _ in range(50 * CASES))


def plain_hypothesis(space: Space) -> Iterable[Case | None]:
    """st.integers for each size, up to four times what tilefuzz calls usual, and st.sampled_from for the rest."""
    cases = []

    @seed(1)
    @settings(max_examples=CASES, database=None, phases=[Phase.generate], deadline=None,
              suppress_health_check=list(HealthCheck))  # fmt: skip
    @given(st.data())
    def draw(data):
        def size(field, domain, count, total):
            most = max(domain.numbers[0], min(domain.numbers[-1], 4 * field.usual))
            return [data.draw(st.integers(domain.numbers[0], most)) for _ in range(count)]

        def choose(values):
            return values[data.draw(st.integers(0, len(values) - 1))]

        cases.append(drawn(space, choose, size))

    key = repr((space.op.name, space.domains))
    if key not in _drawn_for:
        draw()
        _drawn_for[key] = cases
    return _drawn_for[key]


_drawn_for = {}


def own_cases(space: Space, compiles: bool = False) -> Iterator[Case]:
    return stream(space, f"1 {space.op.name}", compiles=compiles)


def rounded(exact: Array, got: Array) -> Array:
    return decoded(exact.astype(got.dtype))


def within_1e_2(prepared: PreparedCase, name: str, got: Array, exact: Array) -> bool:
    return np.allclose(decoded(got), rounded(exact, got), rtol=1e-2, atol=1e-2, equal_nan=True)


def assert_close(prepared: PreparedCase, name: str, got: Array, exact: Array) -> bool:
    # A float32 result of 16-bit inputs gets their tolerance.
    dtype = prepared.judge.result_format(name, got.dtype).name
    dtype = prepared.case["dtype"] if dtype == "float32" and prepared.case["dtype"] in DEFAULT_TOLERANCES else dtype
    return np.allclose(decoded(got), rounded(exact, got), *DEFAULT_TOLERANCES.get(dtype, (0, 0)), equal_nan=True)


def twice_naive(prepared: PreparedCase, name: str, got: Array, exact: Array) -> bool:
    """FlashAttention's rule: the largest error is at most twice a naive version's, plus its small absolute term."""
    format = prepared.judge.result_format(name, got.dtype)
    reference, plain, numbers = rounded(exact, got), naive(prepared, name, exact, format), decoded(got)
    counted = np.isfinite(exact) & np.isfinite(plain)
    if not (np.isfinite(numbers) | ~counted).all():
        return False
    slack = 2 * np.abs(format_of(got.dtype).round(format_of(got.dtype).round(reference + 0.3) - 0.3) - reference)
    error, allowed, slack = (np.abs(each)[counted].max(initial=0) for each in (numbers - exact, plain - exact, slack))
    return not error > 2 * allowed + slack


def judged_by(agrees: Callable) -> Callable[[Executor, PreparedCase], bool]:
    def fails(executor: Executor, prepared: PreparedCase) -> bool:
        outcome, judge = executor.call(prepared, AS_BUILT).outcome, prepared.judge
        for name, got in outcome.outputs.items():
            answer = judge.answers[name]
            with np.errstate(all="ignore"):
                if judge.shape_problem(name, got) or (
                    judge.verdicts({name: got})[name].failure
                    if isinstance(answer, Selection)
                    else not agrees(prepared, name, got, answer.value)
                ):
                    return True
        return bool(outcome.stop or outcome.unreadable)

    return fails


WAYS = {
    "grid": ("A grid of popular shapes, normal values, 1e-2", grid, judged_by(within_1e_2)),
    "hypothesis": ("Plain Hypothesis, normal values, `assert_close`", plain_hypothesis, judged_by(assert_close)),
    "twice": ("tilefuzz's inputs, FlashAttention's 2× rule", own_cases, judged_by(twice_naive)),
    "jit": (
        "tilefuzz, keeping shapes as for a jitted kernel",
        lambda space: own_cases(space, compiles=True),
        lambda executor, prepared: bool(run_all_checks(CaseCalls(executor, prepared), rerun_if_passing=False)),
    ),
}


def first_failures(way: str, targets: list[str], most: int) -> list[int | None]:
    """For each target, the case at which this way first fails."""
    _, cases_of, fails = WAYS[way]
    found, prepared_cases, shared = [], {}, None
    with Hosts() as hosts:
        for target in targets:
            (selected,) = hosts.resolve(target)
            (executor,) = open_executors([(selected, selected.spec.space)], [hosts], Limits())
            # Neighbours in a file often get the same cases, and so can share their references.
            own = executor.space, executor.spec.conventions, executor.spec.precision
            prepared_cases, shared = prepared_cases if shared == own else {}, own
            work, at = 0, None
            for number, case in enumerate(islice(filter(None, cases_of(executor.space)), most), 1):
                if cases_of in (grid, plain_hypothesis):
                    work += executor.space.op.cost(case)
                try:
                    prepared_cases[case] = prepared_cases.get(case) or executor.prepare(case)
                    at = number if fails(executor, prepared_cases[case]) else None
                except Unsupported:
                    continue
                if at or work > most * WORK_FOR_A_CASE:
                    break
            print(f"{way} {selected.spec.name}: {at}", file=sys.stderr, flush=True)
            found.append(at)
    return found


def flagged(way: str, targets: list[str], most: int) -> dict[str, int]:
    parts = [targets[at : at + 16] for at in range(0, len(targets), 16)]
    with ProcessPoolExecutor(JOBS) as pool:
        firsts = chain(*pool.map(first_failures, [way] * len(parts), parts, [most] * len(parts)))
    return {target: at for target, at in zip(targets, firsts, strict=True) if at}


if __name__ == "__main__":
    faulty, sound = benchmark()
    rows = []
    for way in sys.argv[1:] or WAYS:
        found, alarms = flagged(way, list(faulty), CASES), flagged(way, list(sound), SOUND_CASES)
        # An alarm that sound kernels of the same op also raise says nothing.
        telling = [target for target in found if faulty[target].op not in {sound[each].op for each in alarms}]
        rows.append([WAYS[way][0], len(found), len(alarms), len(telling)])
    table(["Way", f"Flagged, of {len(faulty)} faulty", f"Of {len(sound)} sound", "Faults told from sound"], *rows)
