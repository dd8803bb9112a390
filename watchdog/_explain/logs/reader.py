"""Reads one log, a block at a time. Most blocks hold no known message, and are passed over."""

from __future__ import annotations

import contextlib
import html
import json
import re
import sys
from typing import Any, AnyStr

from ..._torch.flight_recorder import Frame
from ..model import MOST_RANKS, Crash
from . import tracebacks
from .errors import kind_of
from .events import Event, Kind, Process
from .messages import MESSAGES, Message, Part, exit_code
from .prefixes import clock_of, writer_of
from .runs import Log

COLOUR = re.compile(r"\x1b\[[0-9;?]*[A-Za-z]")
_DIGITS = b"0123456789"
_WORDS = {
    word: word.encode().translate(None, _DIGITS)
    for word in (*(message.after for message in MESSAGES), *tracebacks.WORDS)
}
_AGENT = re.compile(r" (\d+) \S+\] failed \(exitcode")
_LINE_END = 10_000
_MOST_FRAMES = 200
# These kinds of message are about another process than the one that wrote them.
_SUBJECTS = (Kind.ENDED, Kind.STOPPED, Kind.SUCCEEDED, Part.RELAY)


class LogReader:
    def __init__(self, path: str, modified: float) -> None:
        self.log = Log(path, modified)
        self._tracebacks = tracebacks.Tracebacks()
        self._number = 1
        self._words: set[str] = set()  # The previous block had these keywords.
        # These are the lines, without digits, of the last block read if it held nothing of note. A
        # job that retries repeats such lines for hours, so blocks of them are skipped.
        self._harmless: set[bytes] = set()
        self._fields: dict[Process, dict[str, str]] = {}
        # This has each writer's latest stack or list of ranks, which its next lines may continue.
        self._lists: dict[Process, Event] = {}
        self._last_ended = Process()

    def read(self, block: str) -> None:
        block = COLOUR.sub("", block) if "\x1b" in block else block
        block = html.unescape(block) if "&" in block and "&quot;" in block else block
        block = block.replace("\xa0", " ").replace("\0", "")
        # Without their digits, the lines of a block are mostly the same few, and quick to search.
        forms = set(block.encode(errors="replace").translate(None, _DIGITS).splitlines())
        text = b"\n".join(map(_shortened, forms))
        own = {word for word, form in _WORDS.items() if form in text}
        words, self._words = own | self._words, own
        if not self.log.is_listening and (not words or forms <= self._harmless):
            self.log.pass_over(block)
            self._number += block.count("\n")
            return
        messages = [message for message in MESSAGES if message.after in words]
        self.log.has_news = False
        for whole in block.split("\n"):
            # A progress bar redraws itself after a carriage return, which starts no new line.
            for line in whole.split("\r") if "\r" in whole else (whole,):
                if line := line.rstrip():
                    self._read_line(line, messages)
            self._number += 1
        self._number -= 1
        # A block with a traceback's frames is never skipped, since the error may come in the next.
        is_harmless = not (self.log.has_news or b"]: Traceback" in text or b"<module>" in text)
        self._harmless = forms if is_harmless else set()

    def finish(self) -> None:
        """Records each traceback that the log cuts off, since its process evidently had trouble."""
        for stream, traceback in self._tracebacks.open.items():
            text = "a traceback that is cut off, in {0.file}:{0.line}".format(traceback.frames[-1])
            event = Event(Kind.TROUBLE, writer_of(f"{stream} "), self._number, text)
            event.is_fatal = stream.startswith("[rank")
            self.log.add(event)

    def _read_line(self, line: str, messages: list[Message]) -> None:
        if line.startswith('{"log":'):  # Docker keeps each line in a JSON object.
            with contextlib.suppress(KeyError, RecursionError, ValueError):
                line = str(json.loads(line)["log"]).rstrip()
        line = _shortened(line)
        event = self._tracebacks.read(line, self._number)
        if isinstance(event, Event):
            self.log.add(event)
        if event is not False and "WorkNCCL(" not in line:
            return
        for message in messages:
            if message.word in line and self._read_messages(message, line):
                if message.kind not in (Kind.TROUBLE, Part.FOLDED):
                    return
                break
        self.log.hear(line, self._number)

    def _read_messages(self, message: Message, line: str) -> bool:
        """Handles each match in the line, as processes that write at once can share a line."""
        start = max(line.find(message.word) - 400, 0)
        prefix = line[: min(start, 100)]
        is_found = False
        for found in message.pattern.finditer(line, start):
            at = found.start("start" if "start" in message.pattern.groupindex else 0)
            prefix += line[start:at][-400:]
            fields = {name: value for name, value in found.groupdict().items() if value}
            self._handle(message.kind, writer_of(prefix), fields, line[at:][:2000], line)
            prefix, start, is_found = "", found.end(), True
            if message.kind not in (Kind.ECHO, Part.MISSING):
                break
        return is_found

    def _handle(
        self, kind: Kind | Part, writer: Process, fields: dict[str, str], text: str, line: str
    ) -> None:
        # Only the first line of a listed stack has torch's rank tag, so `source` omits the rank.
        source = writer._replace(rank=None, group_rank=None)
        self.log.has_news |= kind in (Part.FRAME, Part.MISSING, Part.FIELDS)
        size = int(fields.get("size") or int(fields.get("peers", -1)) + 1)
        self.log.run.world_size = max(self.log.run.world_size, size)
        if kind is Part.FIELDS:
            self._fields.setdefault(source, {}).update(fields)
        elif kind is Part.RELAY:
            self._tracebacks.relayed_for = _named(fields, writer) if fields else self._last_ended
        elif kind is Part.FRAME and source in self._lists:
            self._add_frame(self._lists[source], fields)
        elif kind is Part.MISSING:
            self._add_missing(source, fields, text)
        elif kind is Part.FOLDED:
            self.log.run.is_folded = True
        elif isinstance(kind, Kind):
            event = Event(kind, writer, self._number, text.strip(), fields=fields)
            event.code, event.clock = exit_code(fields), clock_of(line[:400])
            self._add_event(event, source, line)

    def _add_event(self, event: Event, source: Process, line: str) -> None:
        if event.kind in _SUBJECTS:
            return self._add_ending(event, source, line)
        if event.kind is Kind.ERROR:
            event.error = Crash("", re.sub(r"^\[[^\]]*Rank \d+\] ", "", event.text), ())
            event.kind = kind_of(event.error) or event.kind
        event.is_fatal = event.kind in (Kind.ERROR, Kind.ECHO, Kind.OVERFLOW)
        if event.kind in (Kind.STACK, Kind.CALL_STACK, Kind.STALL):
            self._lists[source] = event
        if event.kind is Kind.STACK and source in self._fields:
            event.process = _named(self._fields[source], event.process, is_writer=True)
        # A stack from faulthandler is added later, if its outermost frame shows the main thread.
        if event.kind is not Kind.STACK or "main" in event.fields:
            self.log.add(event)

    def _add_ending(self, event: Event, source: Process, line: str) -> None:
        fields = event.fields
        if event.kind is Kind.ENDED and event.text.lower().startswith("exit"):
            fields |= self._fields.pop(source, {})
            event.is_relayed = "rank" in fields
        event.process = self._last_ended = _named(fields, event.process)
        if agent := _AGENT.search(line[:600]):
            event.claim = ("agent", source, agent[1]), event.line
        elif "root" in fields and "rank" in fields:
            event.claim = ("root", int(fields["rank"]) - int(fields["local_rank"])), fields["pid"]
        for first, last in re.findall(r"(\d{1,7})(?:-(\d{1,7}))?", fields.get("tasks", "")):
            for task in range(int(first), min(int(last or first) + 1, MOST_RANKS)):
                process = event.process._replace(task=task)
                self.log.add(Event(event.kind, process, event.line, event.text, code=event.code))
        if "tasks" not in fields and event.code != 0:
            self.log.add(event)

    def _add_frame(self, event: Event, fields: dict[str, str]) -> None:
        file, depth = fields["file"], len(event.frames)
        if int(fields.get("depth", depth)) != depth or depth >= _MOST_FRAMES:
            # Several ranks have printed their stacks into each other, or this one is too deep.
            return
        # py-spy gives the path of a library's file from its package on.
        if re.split(r"[/.]", file)[0] in (*sys.stdlib_module_names, "torch"):
            file = f"site-packages/{file}"
        event.frames.append(Frame(file, fields["function"], int(fields["line"])))
        if event.kind is Kind.STACK and fields["function"] == "<module>":
            self.log.add(event)

    def _add_missing(self, source: Process, fields: dict[str, str], text: str) -> None:
        event = self._lists.get(source)
        if event is None or event.kind is not Kind.STALL:
            event = self._lists[source] = Event(Kind.STALL, source, self._number, text)
            self.log.add(event)
        if not event.fields:
            event.line, event.text = self._number, text
        for name in fields["name"].split(", ")[:16] if len(event.fields) < 4096 else ():
            event.fields[name] = f"{event.fields.get(name, '')} {fields['ranks']}"[:4000]


def _shortened(line: AnyStr) -> AnyStr:
    """Keeps both ends of a long line, since a message follows either a prefix or a progress bar."""
    return line if len(line) <= 2 * _LINE_END else line[:_LINE_END] + line[-_LINE_END:]


def _named(fields: dict[str, str], writer: Process, *, is_writer: bool = False) -> Process:
    """Returns the process that a message names. It is on the node that wrote the message."""
    known = writer if is_writer else Process(task=writer.task, host=writer.host)
    names = fields.keys() & {"rank", "local_rank", "task", "pid"}
    numbers: dict[str, Any] = {name: abs(int(fields[name])) for name in names}
    return known._replace(host=fields.get("host", known.host), **numbers)
