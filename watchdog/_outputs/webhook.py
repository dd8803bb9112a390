"""Posts one event to the webhook. The extension runs this file as a program of its own.

Its input is the URL on one line, and then the event as JSON. It uses only the standard library.
"""

import base64
import json
import os
import signal
import sys
import time
from collections.abc import Iterator
from typing import Any

MOST_BYTES = 64_000
MOST_TEXT_LETTERS = 3900  # Slack splits or cuts a message of more than 4,000 characters.
_SECONDS_PER_ATTEMPT = 5
# We pause for these seconds before each retry, or longer if Retry-After asks for that.
_RETRY_PAUSES = (0.5, 1.0, 2.0)
# We give up rather than pause for longer in all, since a launcher may wait for this program, which
# shares the rank's stderr.
_MOST_SECONDS_OF_PAUSES = 30
# A redacted post keeps only these fields of a report. Any other may quote the job's code.
_FACTS = frozenset((
    "schema", "cause", "ends_job", "world", "job_id", "suspects", "suspect_hosts",
    "suspect_processes", "group", "seq", "op", "tainted", "diverged_at", "world_size", "time",
    "path", "ranks", "rank", "party", "parties", "state", "host", "pid", "waits_for", "stack",
    "file", "line", "function", "user", "history", "transfers", "call", "site", "threads", "main",
    "activity", "workers", "sample", "progress", "steps", "backward_passes", "batches",
    "next_step", "evidence", "kind", "device", "severity",
    "slowdowns", "waiting_ranks", "share", "place",
    "number", "awaited", "shares", "depth",
))  # fmt: skip


def body_of(event: dict[str, Any], *, redacts: bool) -> bytes:
    report, text = event["report"], event["text"]
    if redacts:
        report = _facts_in(report)
        report["message"] = _summary_of(report)
        # The texts of these two events name files and functions, and quote no code.
        text = text if event["event"] in ("resolved", "slowdown") else report["message"]
    head = {"event": event["event"], "text": _for_chat(text, _whereabouts(report))}
    bodies = (
        json.dumps({**head, "report": each}, ensure_ascii=False, separators=(",", ":")).encode()
        for each in _smaller_and_smaller(report)
    )
    return next(body for body in bodies if len(body) <= MOST_BYTES)


def _facts_in(value: Any) -> Any:
    if isinstance(value, dict):
        return {name: _facts_in(each) for name, each in value.items() if name in _FACTS}
    return [_facts_in(each) for each in value] if isinstance(value, list) else value


def _summary_of(report: dict[str, Any]) -> str:
    call = f" in {report['op']} #{report['seq']} of group {report['group']}" if report["op"] else ""
    suspects = f"; suspects: {_some(report['suspects'])}" if report["suspects"] else ""
    lines = [f"{report['cause']}{call}{suspects}"]
    for party in report["parties"][:8]:
        frame = next((each for each in party["stack"] if each["user"]), None)
        place = f" at {os.path.basename(frame['file'])}:{frame['line']}" if frame else ""
        lines.append(f"  {_some(party['ranks'])}: {party['state']}{place}")
    return "\n".join(lines + ([f"Full report: {report['path']}"] if report["path"] else []))


def _whereabouts(report: dict[str, Any]) -> str:
    hosts = f"Suspect hosts: {_some(report['suspect_hosts'])}\n" if report["suspect_hosts"] else ""
    return hosts + (f"Job: {report['job_id']}" if report["job_id"] else "")


def _some(items: list[Any]) -> str:
    return ", ".join(map(str, items[:8])) + (f" and {len(items) - 8} more" if items[8:] else "")


def _for_chat(text: str, whereabouts: str) -> str:
    """Shortens the text until the message fits, and keeps the suspect hosts at its end."""
    while len(block := _code_block(f"{text}\n{whereabouts}".rstrip())) > MOST_TEXT_LETTERS:
        if len(text) > 100:
            text = text[: len(text) * 9 // 10] + "..."
        else:
            whereabouts = whereabouts[: len(whereabouts) * 9 // 10]
    return block


def _code_block(text: str) -> str:
    """Quotes text so that nothing in it can end the block. Slack acts on <...> even in there."""
    text = text.replace("&", "&amp;").replace("<", "&lt;").replace(">", "&gt;")
    return "```\n" + text.replace("``", "`\N{ZERO WIDTH SPACE}`\N{ZERO WIDTH SPACE}") + "\n```"


def _smaller_and_smaller(report: dict[str, Any]) -> Iterator[dict[str, Any]]:
    yield report
    report = {**report, "truncated": True}
    for most_items, most_letters in ((64, 24_000), (16, 8000), (4, 2000), (1, 100)):
        cut = _cut(report, most_items, most_letters)
        # The suspects are cut last, because a receiver may act on them.
        yield {**cut, **{name: report[name] for name in ("suspects", "suspect_hosts")}}
    yield from (_cut(report, most_items, 100) for most_items in (4, 1, 0))


def _cut(value: Any, most_items: int, most_letters: int) -> Any:
    if isinstance(value, dict):
        return {name: _cut(each, most_items, most_letters) for name, each in value.items()}
    if isinstance(value, list):
        return [_cut(each, most_items, most_letters) for each in value[:most_items]]
    return value[:most_letters] if isinstance(value, str) else value


def _post(url: str, body: bytes) -> None:
    import urllib.parse
    import urllib.request

    class NoRedirects(urllib.request.HTTPRedirectHandler):
        def redirect_request(self, *_: object) -> None:
            """Refuses a redirect, which urllib would follow with a GET and so lose the event."""

    parts = urllib.parse.urlsplit(url)
    login, _, host = parts.netloc.rpartition("@")
    headers = {"Content-Type": "application/json", "User-Agent": "collective-watchdog"}
    if login:
        secret = base64.b64encode(urllib.parse.unquote_to_bytes(login))
        headers["Authorization"] = f"Basic {secret.decode()}"
    request = urllib.request.Request(parts._replace(netloc=host).geturl(), body, headers)
    signal.alarm(_SECONDS_PER_ATTEMPT)  # This kills our helper process if a name lookup hangs.
    urllib.request.build_opener(NoRedirects).open(request, timeout=_SECONDS_PER_ATTEMPT - 1).close()


def _post_with_retries(url: str, body: bytes) -> None:
    """Tries again only after 429 or 5xx. An endpoint that was silent may have taken the event."""
    from urllib.error import HTTPError

    paused = 0.0
    for usual_pause in _RETRY_PAUSES:
        try:
            return _post(url, body)
        except HTTPError as error:
            pause = max(usual_pause, _seconds_in(error.headers.get("Retry-After", "")))
            paused += pause
            if not (error.code == 429 or error.code >= 500) or paused > _MOST_SECONDS_OF_PAUSES:
                raise
        signal.alarm(0)
        time.sleep(pause)
    _post(url, body)


def _seconds_in(retry_after: str) -> float:
    """Reads a Retry-After header, which holds seconds or a date. Anything else counts as 0."""
    from email.utils import parsedate_to_datetime

    try:
        if retry_after.strip().isdecimal():
            return float(retry_after)
        return parsedate_to_datetime(retry_after).timestamp() - time.time()
    except ValueError:
        return 0


def main() -> None:
    # We close the inherited sockets, or the rank's peers would not see it die.
    os.closerange(3, 1 + max(map(int, os.listdir("/proc/self/fd"))))
    url = sys.stdin.buffer.readline().decode().strip()
    try:
        body = body_of(json.load(sys.stdin.buffer), redacts="--redact" in sys.argv)
        _post_with_retries(url, body)
    except Exception as error:  # We print only the class, because the text may quote the URL.
        cause = getattr(error, "reason", error)
        why = f"HTTP {error.code}" if hasattr(error, "code") else type(cause).__name__
        os.write(2, f"watchdog: the webhook has not taken an event: {why}\n".encode())


if __name__ == "__main__":
    main()
