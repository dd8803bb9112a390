"""Puts Python's tracebacks together, though many processes write theirs at once.

The line of a frame can be recognised behind any prefix. The lines that follow it cannot, so they
are found by having a prefix of the same shape.
"""

from __future__ import annotations

import dataclasses
import functools
import re
from dataclasses import dataclass

from ..._torch.flight_recorder import Frame
from ..model import Crash
from .errors import is_launchers, kind_of
from .events import Event, Process
from .prefixes import shape_of, stream_of, writer_of

WORDS = ("Traceback (most", 'File "', "Error", "Exception", "KeyboardInterrupt")
_FRAME = re.compile(r'File "([^"]+)", line (\d{1,9})(?:, in (\S+)|$)')
_NAME = r"(?:\w+\.)*\w*?(?:[a-zA-Z]Error|Exception|KeyboardInterrupt)"
# Processes that write at the same moment can repeat the name and the colon.
_EXCEPTION = re.compile(
    rf"({_NAME}|[\w.<>]+\.[A-Z]\w*|\w+\.(?:\w*error|timeout)|(?:[A-Z][a-z]+){{2,}})\1*"
    r"(?:\(\w+\))?(?:(?:: )+(.*)|:?$)"
)
_LONE_EXCEPTION = re.compile(rf"(?:^|[\]:)|>]) *(?={_NAME}(?:: |(?<=Interrupt)$))")
_CHAIN = re.compile(r"During handling of the above|The above exception was|Original Traceback")
_IGNORED = re.compile(r"Exception (?:ignored|in thread)|--- Logging error")
_UNCAUGHT = re.compile(r"\[rank\d+\]: $")
_OUTERMOST = ("<module>", "_run_module_as_main", "_bootstrap")
_MOST_FRAMES = 200
_MOST_SHAPES = 8
_MOST_LINES_AFTER_FRAME = 100
_MOST_STREAMS = 1 << 18


@dataclass(slots=True)
class _Traceback:
    frames: list[Frame]  # The outermost frame comes first.
    header: str  # The text before "Traceback" may name the writer where the frames do not.
    relayed_for: Process | None
    cause: Event | None  # Python printed this exception just before, as the cause of this one.
    is_ignored: bool


class Tracebacks:
    def __init__(self) -> None:
        # A launcher is about to print the traceback of this process.
        self.relayed_for: Process | None = None
        # This has the unfinished traceback of each writer, by the prefix of its lines.
        self.open: dict[str, _Traceback] = {}
        self._last: dict[str, Event] = {}
        self._chained: set[str] = set()
        self._ignored: set[str] = set()
        self._header = ""
        # After this line number, we stop looking for the rest of the unfinished tracebacks.
        self._awaited_until = 0
        self._shapes: list[re.Pattern[str]] = []

    def read(self, line: str, number: int) -> Event | bool:
        """Returns the event that the line completes, or else whether it was part of a traceback."""
        at = line.find('File "')
        # The text of an error may quote a frame too.
        if 0 <= at < 400 and "Error: " not in line[:at] and (frame := _frame_in(line[at:])):
            self._add_frame(line[:at], frame)
            # Each open traceback may still print a source line, its carets and its error.
            self._awaited_until = number + _MOST_LINES_AFTER_FRAME + 3 * len(self.open)
            return True
        if "bove exception" in line or "Traceback (most" in line or "Exception i" in line:
            self._read_heading(line)
            return False
        for shape in self._shapes if self.open and number <= self._awaited_until else ():
            if (prefix := shape.match(line)) and (stream := stream_of(prefix[0])) in self.open:
                text, frames = line[prefix.end() :].lstrip(), self.open[stream].frames
                if found := _EXCEPTION.match(text):
                    return self._close(line[: len(line) - len(text)], found, number)
                if text and not frames[-1].text and line[prefix.end() - 1 :].find("  ") in (0, 1):
                    frames[-1] = _with_text(frames[-1], text)
                    return True
                break
        is_named = "Error: " in line or "Exception: " in line or "KeyboardInterrupt" in line
        start = _LONE_EXCEPTION.search(line, 0, 600) if is_named else None
        if start and (found := _EXCEPTION.match(line, start.end())):
            return self._close(line[: start.end()], found, number)
        return False

    def _read_heading(self, line: str) -> None:
        if found := _CHAIN.search(line):
            self._chained.add(stream_of(line[: found.start()]))
        elif found := _IGNORED.search(line):
            self._ignored.add(stream_of(line[: found.start()]))
        elif (at := line.find("Traceback (most")) >= 0:
            self._header = line[:at]
            self.open.pop(stream_of(self._header), None)

    def _add_frame(self, prefix: str, frame: Frame) -> None:
        if (traceback := self.open.get(stream := stream_of(prefix))) is not None:
            traceback.frames.append(frame)
            del traceback.frames[1 : 1 + (len(traceback.frames) > _MOST_FRAMES)]
            return
        if len(self.open) + len(self._last) > _MOST_STREAMS:
            self.open, self._last = {}, {}
        cause = self._last.get(stream) if stream in self._chained else None
        self.open[stream] = _Traceback(
            [frame], self._header, self.relayed_for, cause, stream in self._ignored
        )
        self._header, self.relayed_for = "", None
        self._chained.discard(stream)
        self._ignored.discard(stream)
        if (shape := shape_of(prefix)) not in self._shapes:
            shapes = [shape, *self._shapes[: _MOST_SHAPES - 1]]
            self._shapes = sorted(shapes, key=lambda it: -len(it.pattern))

    def _close(self, prefix: str, found: re.Match[str], number: int) -> Event | bool:
        stream = stream_of(prefix)
        traceback = self.open.pop(stream, None) or _Traceback([], "", None, None, False)
        frames, cause = traceback.frames, traceback.cause
        error = Crash(found[1], (found[2] or "")[:2000], tuple(reversed(frames)))
        if traceback.is_ignored or (kind := kind_of(error)) is None:
            self._last.pop(stream, None)
            return traceback.is_ignored
        process = traceback.relayed_for or self._writer(prefix, traceback.header)
        event = Event(kind, process, number, found[0][:2000], error)
        # A traceback that was caught begins at the function that caught it. Torch puts the rank
        # before each line only if nobody has caught the error.
        is_whole = bool(frames) and frames[0].function in _OUTERMOST
        is_whole = is_whole and not frames[0].file.endswith("threading.py")
        is_tagged = "[rank" in prefix and _UNCAUGHT.search(prefix) is not None
        event.is_relayed = traceback.relayed_for is not None
        is_fatal = is_whole or is_tagged or event.is_relayed
        if is_launchers(error.stack):
            event.fields["launcher"] = "the launcher"
        if cause is not None:
            event = dataclasses.replace(cause, led_to=event.text)
        event.is_fatal |= is_fatal
        if is_whole and is_tagged:
            event.claim = ("error", process.rank), event.text
        self._last[stream] = event
        return event

    @staticmethod
    def _writer(prefix: str, header: str) -> Process:
        writer = writer_of(prefix)
        if header == prefix or not writer.is_anonymous or "|" in header or "[rank" in header:
            return writer
        named = writer_of(header)
        return named if named.node == writer.node else writer


# A job that retries prints the same few frames for hours.
@functools.lru_cache(maxsize=4096)
def _frame_in(text: str) -> Frame | None:
    found = _FRAME.match(text)
    return Frame(found[1], found[3] or "<module>", int(found[2])) if found else None


@functools.lru_cache(maxsize=4096)
def _with_text(frame: Frame, text: str) -> Frame:
    return frame._replace(text=text[:400])
