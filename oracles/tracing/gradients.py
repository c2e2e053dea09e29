"""Adds the backward pass of a graph to that graph, so that it is bounded as the forward pass is.

The formulas are those that backward kernels use, since the bound of a formula covers its cancellations and no others.
"""

import math
from collections import defaultdict
from collections.abc import Callable, Mapping, Sequence
from typing import NamedTuple

import numpy as np

from tilefuzz.core.formats import FLOAT32, Array, Format
from tilefuzz.oracles.bounds.arithmetic import extra_roundoff
from tilefuzz.oracles.bounds.softmax import HOPELESS
from tilefuzz.oracles.expected import EPSILON
from tilefuzz.oracles.tracing import primitives
from tilefuzz.oracles.tracing.decays import Decay
from tilefuzz.oracles.tracing.graph import CannotBound, Graph, Step
from tilefuzz.oracles.tracing.traced import Traced

# Takes the cotangent, the step's result and its operands. Returns the cotangent of one operand, perhaps broadcast.
Rule = Callable[..., Traced]


def _reversed_sum(x: Traced) -> Traced:
    return x[..., ::-1].apply(primitives.CUMULATIVE_SUM)[..., ::-1]


def _above(x: Traced, other: object) -> Traced:
    return x.apply(primitives.EXCEEDS, other)


def _base(g: Traced, y: Traced, x: Traced, power: Traced) -> Traced:
    if power.ids.size == 1 and not power.graph.steps[power.graph.step_of[power.ids.item()]].primitive:
        exponent = power.value.item()
        return g * (x if exponent == 2 else x ** (exponent - 1)) * exponent if exponent else g * 0.0
    return g * power * x ** (power - 1.0)


def _sorted(g: Traced, y: Traced, x: Traced) -> Traced:
    is_used = np.flatnonzero(g.ids.reshape(-1, x.shape[-1]).any(0))
    count = int(is_used.max(initial=-1)) + 1
    columns = x.graph.plain(x.ranked(-1, count, descending=True).ids).astype(np.int64)
    starts = np.arange(0, x.ids.size, x.shape[-1]).reshape(*x.shape[:-1], 1)
    return g[..., :count].summed_into(starts + columns, x.shape)


def _cumulative_log_sum_exp(g: Traced, y: Traced, x: Traced) -> Traced:
    is_later = x.lifted(np.triu(np.ones((x.shape[-1],) * 2, bool)))
    return (is_later.choose(x[..., None] - y[..., None, :], -math.inf).function("exp") * g[..., None, :]).sum(-1)


_RULES: dict[str, tuple[Rule | None, ...]] = {
    "add": (lambda g, *_: g, lambda g, *_: g),
    "multiply": (lambda g, y, a, b: g * b, lambda g, y, a, b: g * a),
    "divide": (lambda g, y, a, b: g / b, lambda g, y, a, b: -(g * y / b)),
    "power": (_base, lambda g, y, x, power: g * y * x.function("log")),
    "negate": (lambda g, *_: -g,),
    "cast": (lambda g, *_: g,),
    "quantise": (lambda g, *_: g,),
    "where": (None, lambda g, y, mask, *_: mask.choose(g, 0.0), lambda g, y, mask, *_: mask.choose(0.0, g)),
    "maximum": (lambda g, y, a, b: _above(a, b).choose(g, 0.0), lambda g, y, a, b: _above(a, b).choose(0.0, g)),
    "minimum": (lambda g, y, a, b: _above(b, a).choose(g, 0.0), lambda g, y, a, b: _above(b, a).choose(0.0, g)),
    "abs": (lambda g, y, x: _above(x, 0.0).choose(g, -g),),
    "exp": (lambda g, y, x: g * y,),
    "expm1": (lambda g, y, x: g * (y + 1.0),),
    "sigmoid": (lambda g, y, x: g * y * (1.0 - y),),
    "tanh": (lambda g, y, x: g * (1.0 - y * y),),
    "log": (lambda g, y, x: g / x,),
    "log2": (lambda g, y, x: g / (x * math.log(2)),),
    "log10": (lambda g, y, x: g / (x * math.log(10)),),
    "log1p": (lambda g, y, x: g / (x + 1.0),),
    "sqrt": (lambda g, y, x: g / (y * 2.0),),
    "rsqrt": (lambda g, y, x: g * y * y * y * -0.5,),
    "sin": (lambda g, y, x: g * x.function("cos"),),
    "cos": (lambda g, y, x: -(g * x.function("sin")),),
    "sinh": (lambda g, y, x: g * x.function("cosh"),),
    "cosh": (lambda g, y, x: g * x.function("sinh"),),
    "erf": (lambda g, y, x: g * (-(x * x)).function("exp") * (2 / math.sqrt(math.pi)),),
    "erfinv": (lambda g, y, x: g * (y * y).function("exp") * (math.sqrt(math.pi) / 2),),
    "asin": (lambda g, y, x: g * (1.0 - x * x).function("rsqrt"),),
    "acos": (lambda g, y, x: -(g * (1.0 - x * x).function("rsqrt")),),
    "acosh": (lambda g, y, x: g * (x * x - 1.0).function("rsqrt"),),
    "atanh": (lambda g, y, x: g / (1.0 - x * x),),
    "atan": (lambda g, y, x: g / (x * x + 1.0),),
    "asinh": (lambda g, y, x: g * (x * x + 1.0).function("rsqrt"),),
    "sum": (lambda g, *_: g,),
    "cumsum": (lambda g, *_: _reversed_sum(g),),
    "prod": (lambda g, y, x: g * y / x,),
    "cumprod": (lambda g, y, x: _reversed_sum(g * y) / x,),
    "max": (lambda g, y, x: x.apply(primitives.IS_LARGEST).choose(g, 0.0),),
    "sorted": (_sorted,),
    "softmax": (lambda g, y, x: y * (g - (y * g).sum(-1, True)),),
    "log_softmax": (lambda g, y, x: g - y.function("exp") * g.sum(-1, True),),
    "logsumexp": (lambda g, y, x: g * (x - y).function("exp"),),
    "logcumsumexp": (_cumulative_log_sum_exp,),
    "matmul": (lambda g, y, a, b: g @ b.transposed, lambda g, y, a, b: a.transposed @ g),
    "stop_gradient": (None,),
}
# The steps that may lie between the exponential of attention and its product with the values.
_KEEP_WEIGHTS = ("cast", "where", "divide")


class _Term(NamedTuple):
    """Part of a step's cotangent: the ids of what is added, and the flat place of each in the step's result."""

    places: Array
    ids: Array


def gradients(
    graph: Graph,
    cotangents: Sequence[tuple[Traced, Traced]],
    inputs: Mapping[str, Traced],
    storage: Format,
    recurrences: Sequence[Sequence[Decay]],
) -> dict[str, Traced]:
    """Returns the gradient of each input, given pairs of a result and its cotangent.

    `storage` is the format in which a kernel may have saved its forward result.
    """
    backward = _Backward(graph, inputs, storage)
    for result, cotangent in cotangents:
        backward.send(cotangent, result.ids)
    backward.run()
    for chain in recurrences:
        backward.allow_for_running_sums(chain)
    backward.run()
    return {
        name: backward.cotangent_of(int(graph.step_of[tensor.ids.min()])) if tensor.ids.size else tensor
        for name, tensor in inputs.items()
    }


class _Backward:
    def __init__(self, graph: Graph, inputs: Mapping[str, Traced], storage: Format) -> None:
        self._graph, self._storage = graph, storage
        self.terms: defaultdict[int, list[_Term]] = defaultdict(list)
        self._received: dict[int, list[_Term]] = {}  # by the additions that have been passed
        self._wanted: set[int] = set()  # the steps that depend on an input, and have a gradient
        for number, step in enumerate(graph.steps):
            depends = any(not self._wanted.isdisjoint(operand.sources) for operand in step.operands)
            is_flat = step.primitive and step.primitive.is_discrete and step.primitive.name not in _RULES
            if step.name in inputs or (depends and not is_flat):
                self._wanted.add(number)

    def send(self, cotangent: Traced, ids: Array) -> None:
        """Adds a cotangent to that of the elements with these ids."""
        targets, terms = (array.ravel() for array in np.broadcast_arrays(ids, cotangent.ids))
        steps = self._graph.step_of.take(targets)
        if steps.size and steps.min() == steps.max():
            parts: list[Array | slice] = [slice(None)]
        else:
            order = np.argsort(steps, kind="stable")
            parts = [part for part in np.split(order, np.flatnonzero(np.diff(steps[order])) + 1) if part.size]
        for part in parts:
            if (number := int(steps[part][0])) in self._wanted:
                self.terms[number].append(_Term(targets[part] - self._graph.steps[number].start, terms[part]))

    def cotangent_of(self, number: int) -> Traced:
        """Returns the sum of all that was sent to a step. One sum in any order also stands for atomic additions."""
        nothing, step = np.zeros(0, np.int32), self._graph.steps[number]
        places, ids = map(np.concatenate, zip((nothing, nothing), *self.terms.pop(number, ()), strict=True))
        return Traced(self._graph, ids).summed_into(places, step.shape).kept_in(step.kept_in)

    def run(self) -> None:
        """Passes all that has been sent back to the inputs."""
        for number in range(len(self._graph.steps) - 1, 0, -1):
            if self._graph.steps[number].primitive and number in self.terms:
                self._through(number)

    def allow_for_running_sums(self, chain: Sequence[Decay]) -> None:
        """Allows for the way of chunked kernels to the gradient of a recurrence's log decays.

        They take it as a running sum over the sequence of state × cotangent going in, minus that going out. Most of
        that cancels, so its error is in proportion to those terms, and not to the gradient.
        """
        graph, shape, products = self._graph, chain[0].places.shape, {decay.product for decay in chain}
        squares = np.zeros(shape)
        for number, received in self._received.items():
            step = graph.steps[number]
            is_update = any(products.intersection(operand.sources) for operand in step.operands)
            if is_update and len(step.shape) == len(shape):
                # The parts of the cotangent may cancel each other too, but reach the running sum one by one.
                places, ids = map(np.concatenate, zip(*received, strict=True))
                cotangent = np.bincount(places, np.abs(graph.values.take(ids)), step.stop - step.start)
                terms = np.square(graph.values.take(step.ids) * cotangent.reshape(step.shape))
                squares = squares + terms.sum(
                    tuple(axis for axis, size in enumerate(shape) if size != step.shape[axis]), keepdims=True
                )
        error = np.nan_to_num(np.sqrt(squares), nan=np.inf, posinf=np.inf) * (
            64 * EPSILON + 4 * extra_roundoff(self._storage)
        )
        slack = Traced(graph, graph.constant(np.zeros(shape), error))
        for decay in chain:
            self.send(slack, decay.exponents(graph))

    def _through(self, number: int) -> None:
        """Passes a step's cotangent on to its operands."""
        graph, step = self._graph, self._graph.steps[number]
        assert step.primitive is not None
        if step.primitive is primitives.ADD:
            self._received[number] = self.terms[number]
        g, y = self.cotangent_of(number), Traced(graph, step.ids)
        operands = [Traced(graph, operand.ids) for operand in step.operands]
        if (places := step.primitive.data) is not None:
            self.send(g[places], operands[0].ids)
            return
        if (name := step.primitive.name) not in _RULES:
            raise CannotBound(f"the gradient of {name}")
        first_new = len(graph.steps)
        if self._storage is not FLOAT32 and name in ("multiply", "divide") and self._scales_a_product(step):
            # Attention's kernels round the gradient of the scores for the next product, and scale only its result.
            g = g.apply(primitives.IN_RANGE)
        for rule, operand in zip(_RULES[name], step.operands, strict=True):
            if rule and not self._wanted.isdisjoint(operand.sources):
                self.send(rule(g, y, *operands), operand.ids)
        if name == "divide":
            self._allow_for_saved_log_sum_exp(step)
        if name == "matmul":
            self._allow_for_saved_output(g, y, operands[0])
            # An einsum may have put the weights second.
            self._allow_for_saved_output(g.transposed, y.transposed, operands[1].transposed)
        if graph.rounds_as_written and step.kept_in is not FLOAT32:
            for new_step in graph.steps[first_new:]:
                if new_step.primitive:
                    new_step.keep_in(step.kept_in)

    def _scales_a_product(self, step: Step) -> bool:
        sources = [self._graph.steps[source] for operand in step.operands for source in operand.sources]
        return any(source.primitive is primitives.MATMUL for source in sources) and any(
            not source.primitive and source.stop - source.start == 1 for source in sources
        )

    def _allow_for_saved_log_sum_exp(self, division: Step) -> None:
        """Lets a softmax that is written as exp / Σ exp be recomputed as exp(score - lse), as the primitive may be.

        The roundings of a score and of the log-sum-exp then no longer cancel. That is as if the sum were off, whether
        the reference divides the weights by it or their product with the values.
        """
        total = self._only_step(division.operands[1].ids)
        if not total or total.primitive is not primitives.SUM:
            return
        if (ids := self._scores_behind(total.operands[0].ids)) is not None:
            terms, scores, sums = map(self._graph.values.take, (total.operands[0].ids, ids, total.ids))
            weights = terms / sums
            rounding = 4 * EPSILON * (np.abs(scores) + np.abs(scores - np.log(weights)))
            errors = np.where(weights > 0, terms * np.expm1(np.minimum(rounding, HOPELESS)), 0.0)
            total.error = errors.sum(-1, keepdims=True)

    def _allow_for_saved_output(self, g: Traced, output: Traced, weights: Traced) -> None:
        """Allows for flash attention's way to the gradient of its scores.

        It takes Σ p·dp as Σ d_out·out, from an output that it has rounded.
        """
        scores = self._scores_behind(weights.ids)
        if scores is not None:
            total = (g * output.kept_in(self._storage)).sum(-1, True)
            # With the sign that the sum has in the gradient, so that noise in the two does not cancel.
            self.send(weights * -total.apply(primitives.deviation(total.value)), scores)

    def _only_step(self, ids: Array) -> Step | None:
        """Returns the step that made all of these elements, if one did."""
        sources = self._graph.operand(ids).sources
        return self._graph.steps[sources[0]] if len(sources) == 1 and ids.all() else None

    def _scores_behind(self, ids: Array) -> Array | None:
        """Returns the scores of which these elements are the softmax or the exponential, if they are."""
        step = self._only_step(ids)
        if step is None or step.primitive is None or step.primitive.name not in ("softmax", "exp", *_KEEP_WEIGHTS):
            return None
        for operand in step.operands:
            if operand.ids.shape == step.shape and not self._wanted.isdisjoint(operand.sources):
                behind = operand.ids.take(ids - step.start)
                return self._scores_behind(behind) if step.primitive.name in _KEEP_WEIGHTS else self._unshifted(behind)
        return None

    def _unshifted(self, ids: Array) -> Array:
        """Returns scores as they were before each row's maximum was subtracted, whose gradient would cancel a term."""
        step = self._only_step(ids)
        if step and step.primitive is primitives.ADD and step.shape and step.operands[0].ids.shape == step.shape:
            shift = np.broadcast_to(step.operands[1].ids, step.shape)
            if (shift == shift[..., :1]).all():
                return np.asarray(step.operands[0].ids.take(ids - step.start))
        return ids
