"""Turns Flight Recorder on, in a torch that has it off."""

import os

from ..._torch import private

_BUFFER_SIZE = 500  # Each read of Flight Recorder costs in proportion to this number of calls.
_has_turned_it_on = False


def ensure_recording() -> bool:
    """Turns Flight Recorder on if that is still possible, and returns whether it is on."""
    global _has_turned_it_on
    if not (private.RECORDING and private.GROUPS):
        return False
    given = next(filter(None, map(os.environ.get, private.BUFFER_VARIABLES)), None)
    if given is not None:
        return given.strip().isdecimal() and int(given) > 0
    if not (private.RECORDS_BY_DEFAULT or _has_turned_it_on or private.DEFAULT_GROUP.get()):
        # Each recorder reads the variable only at its first use, so we can unset it again.
        os.putenv(private.BUFFER_VARIABLES[0], str(_BUFFER_SIZE))
        try:
            for recorder in filter(None, map(private.flight_recorder, ("gloo", "nccl"))):
                recorder.status()
        finally:
            os.unsetenv(private.BUFFER_VARIABLES[0])
        _has_turned_it_on = True
    return private.RECORDS_BY_DEFAULT or _has_turned_it_on
