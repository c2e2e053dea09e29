"""Whether an error that is steady, as a logic bug's is, is told from one that rounding causes."""

from pathlib import Path

import pytest

from tilefuzz.fuzz.execute.executor import open_executors
from tilefuzz.fuzz.execute.hosts import Hosts
from tilefuzz.fuzz.triage.experiments import Experiments
from tilefuzz.fuzz.triage.rounding.logic_bugs import steady_error
from tilefuzz.targets.runner import Limits

WEAK = Path(__file__).parents[1] / "kernels" / "weak.py"
# With one dominant value, the rounding error of these sizes lies past its bound on either side.
SIZES = {"dtype": "float16", "batch": 2, "kv_heads": 2, "group": 2, "head_dim": 197, "seq_len": [40], "q_len": [4]}


@pytest.mark.parametrize(
    ("kernel", "is_steady"),
    [("undeclared_narrow_operands", False), ("weak_and_is_two_percent_too_small_narrow_operands", True)],
)
def test_an_error_is_steady_only_if_it_stays_on_one_side(kernel, is_steady):
    with Hosts() as hosts:
        (selected,) = hosts.resolve(f"{WEAK}::{kernel}")
        space = selected.spec.space
        (executor,) = open_executors([(selected, space)], [hosts], Limits())
        case = space.changed(space.simplest(), SIZES | {"causal": True})
        assert (steady_error(Experiments(executor), case) is not None) == is_steady
