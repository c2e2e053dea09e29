"""What each recipe for values is good for. The engine asks for a trait, and never for a recipe by its name."""

from enum import Enum, auto


class Trait(Enum):
    TYPICAL = auto()  # the random values of an ordinary test
    AMPLIFYING = auto()  # one value dominates, so a small error at its position changes the whole result
    DISTINCT = auto()  # every element differs from its neighbours, so reading the wrong one shows
    STRUCTURED = auto()  # the seed changes nothing, or only moves the one value that matters
    LAST_DECIDES = auto()  # on seed 0, the last element of a long axis decides the result


_TRAITS = {
    "ones": {Trait.STRUCTURED},
    "normal": {Trait.TYPICAL, Trait.DISTINCT},
    "spike": {Trait.AMPLIFYING, Trait.DISTINCT, Trait.STRUCTURED, Trait.LAST_DECIDES},
    "marked": {Trait.STRUCTURED, Trait.LAST_DECIDES},
    "last": {Trait.LAST_DECIDES},
    "wild": {Trait.DISTINCT},
}


def has_trait(recipe: str, trait: Trait) -> bool:
    return trait in _TRAITS.get(recipe, ())
