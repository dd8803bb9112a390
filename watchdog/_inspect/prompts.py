"""Tells whether somebody can type into the debugger that holds a thread."""

import os
import select
import socket
import stat
import sys
from typing import Any
from weakref import WeakKeyDictionary

# This has the socket that each debugger last read, because a makefile("rw") stream has no fileno.
_sockets: WeakKeyDictionary[Any, object] = WeakKeyDictionary()


def can_be_typed_into(debugger: Any, socket_being_read: object) -> bool:
    """Returns whether a pdb or pudb instance reads from a terminal or a live connection.
    `socket_being_read` is the socket that its thread is reading now, if any."""
    if debugger is None:
        return False
    if socket_being_read is not None:
        _sockets[debugger] = socket_being_read
    if os.environ.get("PUDB_TTY") and type(debugger).__module__.startswith("pudb"):
        return True
    # From Python 3.14, `python -m pdb -p PID` attaches through `_sockfile`.
    stream = getattr(debugger, "_sockfile", None)
    if stream is None:
        stream = sys.stdin if getattr(debugger, "use_rawinput", True) else debugger.stdin
    return _is_attended(stream) or _is_attended(_sockets.get(debugger))


def _is_attended(stream: Any) -> bool:
    try:
        descriptor = stream.fileno()
        return os.isatty(descriptor) or _is_live_connection(descriptor)
    except (AttributeError, OSError, ValueError):  # The stream is closed, or is no file.
        return False


def _is_live_connection(descriptor: int) -> bool:
    if not stat.S_ISSOCK(os.fstat(descriptor).st_mode):
        return False
    poller = select.poll()
    poller.register(descriptor, select.POLLRDHUP)
    if poller.poll(0):
        return False
    # A Unix socket on stdin does not count, because some launchers use one in place of a pipe.
    return descriptor != 0 or _family_of(descriptor) != socket.AF_UNIX


def _family_of(descriptor: int) -> int:
    # Given SOCK_NONBLOCK, Python applies no default timeout, and so leaves the socket's mode alone.
    kind = socket.SOCK_STREAM | socket.SOCK_NONBLOCK
    with socket.socket(type=kind, fileno=os.dup(descriptor)) as duplicate:
        return duplicate.family
