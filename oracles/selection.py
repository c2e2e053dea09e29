"""Selections, which are judged by whether they are valid and not against one right answer."""

from collections.abc import Sequence
from dataclasses import dataclass, replace

import numpy as np

from tilefuzz.core.failure import Failure, Kind
from tilefuzz.core.formats import FLUSH, Array, nan_to_num
from tilefuzz.oracles.bounds.arithmetic import Arithmetic
from tilefuzz.oracles.compare import describe_elements


@dataclass(frozen=True)
class Selection:
    """The best `k` of each row, as indices in any order. A row with fewer candidates fills up with -1.

    Attributes:
        scores: [... candidate], with `error`, how far the kernel's own may be off.
        available: which candidates exist.
        forced: those to take whatever their scores.
    """

    scores: Array
    error: Array
    available: Array
    forced: Array
    k: int

    @staticmethod
    def among(scores: Array, k: int, arithmetic: Arithmetic, available: Array, forced: Array) -> "Selection":
        """Returns the selection among input scores, which are exact unless flushed or compared in a narrow format."""
        size = nan_to_num(np.abs(scores), posinf=0.0)
        error = np.where(size < FLUSH, size, 0.0)
        if (arithmetic := arithmetic.without_sums).roundoff:
            error = np.where(size > arithmetic.largest, size, arithmetic.roundoff * size + arithmetic.underflow)
        available, forced = (np.broadcast_to(mask, scores.shape) for mask in (available, forced))
        return Selection(scores, error, available, forced, k)

    @property
    def shape(self) -> tuple[int, ...]:
        """The shape of a valid answer."""
        return (*self.scores.shape[:-1], self.k)

    @property
    def score_range(self) -> tuple[Array, Array]:
        """The least and the most that each score may be. Kernels differ on where NaN ranks."""
        unknown = np.isnan(self.scores) | np.isnan(self.error)
        with np.errstate(invalid="ignore"):
            least, most = self.scores - self.error, self.scores + self.error
        return np.where(unknown, -np.inf, least), np.where(unknown, np.inf, most)

    def example(self) -> Array:
        """Returns one valid answer, in ascending order."""
        order = np.lexsort((-self.scores, ~self.forced, ~self.available))[..., : self.k]
        width = self.scores.shape[-1]
        chosen = np.sort(np.where(np.take_along_axis(self.available, order, -1), order, width))
        padding = [(0, 0)] * (chosen.ndim - 1) + [(0, self.k - chosen.shape[-1])]
        return np.pad(np.where(chosen == width, -1, chosen), padding, constant_values=-1)

    def certain_and_possible(self) -> tuple[Array, Array]:
        """Returns masks of the candidates that every valid answer has, and of those that some valid answer has."""
        least, most = self.score_range
        free = self.available & ~self.forced
        slots = self.k - self.forced.sum(-1, keepdims=True)

        def ranked(scores: Array, place: Array) -> Array:
            """Returns the free score at this place from the top: +inf before the first, -inf after the last."""
            ends = np.full((*scores.shape[:-1], 1), np.inf)
            ordered = np.concatenate([ends, -np.sort(np.where(free, -scores, np.inf)), -ends], -1)
            return np.take_along_axis(ordered, np.minimum(place, ordered.shape[-1] - 1), -1)

        fits = free.sum(-1, keepdims=True) <= slots
        certain = self.forced | free & (fits | (least > ranked(most, slots + 1)))
        return certain, certain | free & (slots > 0) & (most >= ranked(least, slots))

    def count_undecided(self) -> int:
        """Returns how many picks lie in rows where errors in the scores leave every choice open."""
        is_vague = self.available & ~(self.error <= np.maximum(np.abs(self.scores) / 4, FLUSH))
        if not is_vague.any():
            return 0
        certain, possible = self.certain_and_possible()
        is_open = (certain == self.forced).all(-1) & (possible == self.available).all(-1)
        has_choice = self.available.sum(-1) > self.k
        return self.k * int(np.count_nonzero(is_open & has_choice & (2 * is_vague.sum(-1) > self.available.sum(-1))))

    def mismatch(self, name: str, axes: Sequence[str], got: Array) -> Failure | None:
        """Says what makes these indices no valid selection, if anything."""
        got, width = got.astype(np.int64), self.scores.shape[-1]
        columns = np.where((got >= 0) & (got < width), got, width)

        def at_picks(array: Array, elsewhere: object) -> Array:
            return np.take_along_axis(np.concatenate([array, np.full_like(array[..., :1], elsewhere)], -1), columns, -1)

        is_candidate = at_picks(self.available, False)
        taken = np.zeros((*got.shape[:-1], width + 1), bool)
        np.put_along_axis(taken, columns, True, -1)
        left_out = self.available & ~taken[..., :-1]
        order = np.argsort(columns, kind="stable")
        repeated = np.zeros_like(is_candidate)
        np.put_along_axis(repeated, order, np.diff(np.take_along_axis(columns, order, -1), prepend=-1) == 0, -1)
        least, most = self.score_range
        left_out_scores = np.where(left_out, np.where(self.forced, np.inf, least), -np.inf)
        unforced = is_candidate & ~at_picks(self.forced, False)
        lacks_forced = (left_out & self.forced).any(-1, keepdims=True)
        outscored = unforced & (lacks_forced | (at_picks(most, 0.0) < left_out_scores.max(-1, keepdims=True)))
        out_of_range = ~is_candidate & ((got != -1) | left_out.any(-1, keepdims=True))
        wrong = next((mask for mask in (out_of_range, is_candidate & repeated, outscored) if mask.any()), None)
        if wrong is None:
            return None
        index = tuple(int(position) for position in np.unravel_index(wrong.argmax(), wrong.shape))
        row, pick = index[:-1], int(got[index])
        best_left_out = int(left_out_scores[row].argmax())
        if wrong is out_of_range:
            worst = f"got index {pick}, but the candidates are 0..{int(self.available[row].sum()) - 1}"
        elif wrong is not outscored:
            worst = f"got index {pick} more than once"
        elif self.forced[row][best_left_out]:
            worst = f"left out index {best_left_out}, which is always selected"
        else:
            score, better_score = self.scores[row][pick], self.scores[row][best_left_out]
            worst = f"took index {pick} with score {score:.9g}, but left out {best_left_out} with {better_score:.9g}"
        where = describe_elements(name, axes, out_of_range | is_candidate & repeated | outscored)
        return Failure(Kind.WRONG_VALUE, output=name, wrong_result=True, index=index, where=where, worst=worst)


@dataclass(frozen=True)
class Ranking(Selection):
    """A selection from scores [row candidate], in a result of any shape.

    Attributes:
        positions: for each element of the result, its flat position in [row k].
        is_ordered: whether the best must come first.
    """

    positions: Array
    is_ordered: bool

    @property
    def shape(self) -> tuple[int, ...]:
        return tuple(self.positions.shape)

    @property
    def order(self) -> Array:
        """The flat position in the result of each element of [row k]."""
        return np.argsort(self.positions, None).reshape(-1, self.k)

    def example(self) -> Array:
        return np.asarray(np.argsort(-self.scores, kind="stable")[:, : self.k].take(self.positions))

    def mismatch(self, name: str, axes: Sequence[str], got: Array) -> Failure | None:
        picks = got.take(self.order)
        failure = super().mismatch(name, ("row", "place"), picks) or self._out_of_order(name, picks.astype(np.int64))
        if failure is None:
            return None
        is_wrong = self.positions == np.ravel_multi_index(failure.index, picks.shape)
        index = tuple(map(int, np.argwhere(is_wrong)[0]))
        where = f"{name}[{', '.join(f'{axis}={at}' for axis, at in zip(axes, index, strict=True))}]"
        return replace(failure, index=index, where=where)

    def _out_of_order(self, name: str, picks: Array) -> Failure | None:
        least, most = (np.take_along_axis(scores, picks, -1) for scores in self.score_range)
        is_too_late = least > np.minimum.accumulate(most, -1)
        if not (self.is_ordered and is_too_late.any()):
            return None
        index = tuple(map(int, np.argwhere(is_too_late)[0]))
        worst = (
            f"got index {picks[index]} after index {picks[index[0], most[index[0], : index[1]].argmin()]}, out of order"
        )
        return Failure(Kind.WRONG_VALUE, output=name, wrong_result=True, index=index, worst=worst)
