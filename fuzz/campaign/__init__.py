"""A run of many targets on many devices.

One coordinator keeps the counts, the corpus and the state. Jobs, one for each device, ask it for batches of a target's
cases and report what became of them. A job touches no file, so it can be on any host.
"""
