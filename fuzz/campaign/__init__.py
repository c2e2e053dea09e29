"""A run of many targets on many devices.

One desk keeps the counts, the corpus and the state. Lanes, one for each device, borrow stretches of a target's
cases from it and report what became of them. A lane touches no file, so it can be on any host.
"""
