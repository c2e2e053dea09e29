"""The command line, without some of the heuristics that tell bugs apart: `python without.py A,B run ...`.

Whenever one of the others has an effect, the target's name and its own are added to the file `effects`.
"""

import sys
from collections.abc import Callable

from tilefuzz.fuzz.cli.app import run_command
from tilefuzz.fuzz.triage.dedup import projection, shrunk, unshrunk

RULE_SETS = {"unshrunk": unshrunk, "shrunk": shrunk}
# The steps of the experiment that it could do without, and what each returns when it has nothing to add.
STEPS = {"failing_part": None, "other_contents": (), "is_wrong_on_commoner_values": False}
HEURISTICS = [
    *(f"{stage}.{rule.__name__}" for stage, module in RULE_SETS.items() for rule in module.RULES),
    *(f"projection.{name}" for name in STEPS),
]
HEURISTICS.remove("unshrunk.experiment")  # without it every failure would be shrunk


def switched(name: str, heuristic: Callable, nothing: object, removed: list[str]) -> Callable:
    def call(comparison, *arguments):
        if name in removed:
            return nothing
        answer = heuristic(comparison, *arguments)
        if answer is not nothing:
            with open("effects", "a") as effects:
                print(comparison.experiments.executor.spec.name, name, file=effects)
        return answer

    return call


if __name__ == "__main__":
    removed = sys.argv[1].split(",")
    for stage, module in RULE_SETS.items():
        module.RULES = [switched(f"{stage}.{rule.__name__}", rule, None, removed) for rule in module.RULES]
    for name, nothing in STEPS.items():
        setattr(projection, name, switched(f"projection.{name}", getattr(projection, name), nothing, removed))
    run_command(sys.argv[2:])
