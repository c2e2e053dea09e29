"""Tells weak arithmetic from a logic bug whose error happens to be small, and names the arithmetic.

That weak arithmetic could explain an error is no evidence that it does. `pattern` gets evidence from one case,
`evidence` gathers many cases, and `logic_bugs` rules some out. `explain` picks one of the `changes` to a declaration,
and `finding` makes a finding of it.
"""
