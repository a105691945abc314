"""The IRModule is the program: `write` makes one from a listing of calls, and `read` finds what to run in it.

The module is pure dataflow, and stock TVM runs it as it is. Its `prepare` turns the graph's parameters into
folded and packed weights, and its `main` takes the inputs and those weights.
"""

from tilery.schedules.calls import Listing
from tilery.schedules.machine import Machine
from tilery.schedules.module.reader import read
from tilery.schedules.module.writer import write
from tilery.schedules.program import Origin, Program

__all__ = ["program_of", "read", "write"]


def program_of(listing: Listing, machine: Machine) -> Program:
    """Write a listing as a module, and read the program back from that."""
    calls = (*listing.prepare, *listing.main)
    slots = [*listing.arrays.values(), *listing.inputs.values(), *(s for call in calls for s in call.outputs)]
    records = {slot.record.handle: slot.record for slot in slots if slot.record}
    definitions = {call.code: call.definition for call in calls if call.code}
    origins = [Origin(definition, code.schedule) for code, definition in definitions.items()]
    return read(write(listing), machine, records, origins)
