"""What to try: Hypothesis strategies that draw cases, and the tensors that a case stands for."""

from tilefuzz.core.case import Case
from tilefuzz.strategies.inputs import materialise
from tilefuzz.strategies.parts import block_tables, dtypes, seq_lens, sizes
from tilefuzz.strategies.sampling.cases import cases

__all__ = ["Case", "block_tables", "cases", "dtypes", "materialise", "seq_lens", "sizes"]
