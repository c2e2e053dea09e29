"""The oracle for cache writes."""

import numpy as np

from tilefuzz.core.case import Inputs
from tilefuzz.core.formats import decoded, format_of
from tilefuzz.core.op import Conventions, Op
from tilefuzz.oracles.answers import Answers
from tilefuzz.oracles.bounds.arithmetic import Arithmetic, extra_roundoff
from tilefuzz.oracles.expected import EPSILON, Expected


def answers_for(op: Op, inputs: Inputs, arithmetic: Arithmetic, conventions: Conventions) -> Answers:
    is_written, answers = inputs["slot_mapping"] >= 0, {}
    where = np.divmod(inputs["slot_mapping"][is_written], inputs["k_cache"].shape[1])
    for name, source, scale in (("k_cache", "key", "k_scale"), ("v_cache", "value", "v_scale")):
        cache, new = inputs[name].copy(), inputs[source][is_written]
        bound, format = np.zeros(cache.shape), format_of(cache.dtype)
        if cache.dtype == new.dtype:
            cache[where] = new
            answers[name] = Expected(decoded(cache), bound, np.ones_like(bound), bits=cache, final=True)
            continue
        value, quotients = decoded(cache), decoded(new) / inputs.get(scale, 1.0)
        if conventions["float8_overflow"] == "saturate":
            quotients = np.clip(quotients, -format.largest, format.largest)
        relative = 2 * EPSILON + arithmetic.error_of("reciprocal") + 2 * extra_roundoff(arithmetic.operands)
        value[where], bound[where] = quotients, relative * np.abs(quotients) + format.rounding_error(np.abs(quotients))
        answers[name] = Expected(value, bound, np.full_like(bound, np.inf), final=True, only_nan=True)
    return answers
