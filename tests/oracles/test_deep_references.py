"""References that are too deep for the worst-case bound, such as a recurrence of 600 steps."""

import numpy as np
import pytest
import torch

import tilefuzz
from tilefuzz.core.ops import find_op
from tilefuzz.core.precision import Precision
from tilefuzz.oracles.verdict import Judge

STEPS, CHUNK = 600, 64


@tilefuzz.op({"q": "t k", "k": "t k", "v": "t v", "g": "t", "beta": "t"})
def gated_delta_rule(q, k, v, g, beta):
    state, out = q.new_zeros(k.shape[1], v.shape[1]), []
    for step in range(len(q)):
        state = state * g[step].exp()
        state = state + torch.outer(k[step], beta[step] * (v[step] - k[step] @ state))
        out.append(q[step] @ state)
    return torch.stack(out)


def chunked(q, k, v, g, beta, lost_at=None):
    """The same in chunks, by way of a triangular solve and differences of summed log-gates."""
    state, out = torch.zeros(k.shape[1], v.shape[1]), []
    for start in range(0, len(q), CHUNK):
        cq, ck, cv, cg, cb = (x[start : start + CHUNK] for x in (q, k, v, g, beta))
        state = state * (start != lost_at)
        total = cg.cumsum(0)
        decay = (total[:, None] - total).tril().exp().tril()
        system = torch.eye(len(cq)) + (cb[:, None] * (ck @ ck.T) * decay).tril(-1)
        wanted = cb[:, None] * (cv - total.exp()[:, None] * (ck @ state))
        updates = torch.linalg.solve_triangular(system, wanted, upper=False)
        out.append(total.exp()[:, None] * (cq @ state) + (cq @ ck.T * decay) @ updates)
        state = state * total[-1].exp() + (ck * (total[-1] - total).exp()[:, None]).T @ updates
    return torch.cat(out)


@pytest.fixture(scope="module")
def call():
    q, k, v = torch.randn(3, STEPS, 8, generator=torch.Generator().manual_seed(0))
    tensors = {
        "q": q,
        "k": k / k.norm(dim=1, keepdim=True),
        "v": v,
        "g": -q[:, 0].abs() / 20,
        "beta": v[:, 0].sigmoid(),
    }
    inputs = {name: tensor.numpy() for name, tensor in tensors.items()}
    return tensors, Judge(find_op(gated_delta_rule), inputs, (), Precision(), {})


def test_a_chunked_form_passes_and_the_statistical_bound_decides_most_of_it(call):
    tensors, judge = call
    counts = judge.count_elements("out")
    assert judge.ratio("out", chunked(**tensors).numpy()).max() <= 1
    assert counts.statistical > counts.total / 2 and counts.undecided_share < 0.05


def test_a_state_that_is_lost_at_step_64_fails(call):
    tensors, judge = call
    assert judge.ratio("out", chunked(**tensors, lost_at=64).numpy()).max() > 1


@pytest.mark.parametrize("step", [3, 300, 590])
def test_the_gate_of_the_step_before_fails_at_any_one_step(call, step):
    tensors, judge = call
    g = tensors["g"].clone()
    g[step] = g[step - 1]
    assert np.argmax(judge.ratio("out", chunked(**tensors | {"g": g}).numpy()).max(1) > 1) == step
