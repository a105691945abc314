"""Schedules that follow from the structure of a definition, for custom kernels and ops with no rule.

`reading.py` turns the definition into `stages.py`'s arrays of `terms.py`'s expressions, in which a reduction
is a *fold*. `inlining.py`, `nests.py` and `groups.py` then decide by `costs.py`, and `writing.py` emits the
loops.
"""
