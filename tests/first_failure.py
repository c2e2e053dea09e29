"""Runs a target's cases in a real worker, up to the first that fails. Nothing is shrunk, which is what takes time."""

from itertools import islice

from tilefuzz.core.errors import Unsupported
from tilefuzz.fuzz.execute.case_calls import CaseCalls
from tilefuzz.fuzz.execute.checks import run_all_checks
from tilefuzz.fuzz.execute.executor import open_executors
from tilefuzz.fuzz.execute.hosts import Hosts
from tilefuzz.strategies.sampling.stream import stream
from tilefuzz.targets.runner import Limits


def first_failures(targets, cases, seed=1):
    """Returns for each target's name the number of its first failing case, counted from 1, or None."""
    with Hosts() as hosts:
        return {each.spec.name: _first(hosts, each, cases, seed) for each in hosts.resolve(targets)}


def _first(hosts, selected, cases, seed):
    space = selected.spec.space
    (executor,) = open_executors([(selected, space)], [hosts], Limits())
    for number, case in enumerate(islice(stream(space, f"{seed} {space.op.name}", compiles=False), cases), 1):
        try:
            calls = CaseCalls(executor, executor.prepare(case))
            if executor.accepts(case) and run_all_checks(calls, rerun_if_passing=False):
                return number
        except Unsupported:
            continue
    return None
