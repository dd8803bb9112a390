"""Puts metrics in prometheus_client's default registry. Serving them is left to the job."""

from collections.abc import Callable, Iterable, Iterator
from typing import Any

Status = Callable[[], dict[str, Any] | None]

_PREFIX = "collective_watchdog"
_MOST_RANKS = 64
_hangs: dict[str, int] = {}


def expect_causes(causes: Iterable[str]) -> None:
    """Starts each cause's counter at 0: Prometheus sees no increase in one that appears at 1."""
    for cause in causes:
        _hangs.setdefault(cause, 0)


def count_hang(cause: str) -> None:
    _hangs[cause] = _hangs.get(cause, 0) + 1


def export(status: Status) -> None:
    """Has each scrape call `status`. A later call only replaces that function."""
    try:
        from prometheus_client import REGISTRY
    except ImportError as error:
        raise ImportError(
            "Metrics need prometheus_client: pip install 'collective-watchdog[prometheus]'"
        ) from error
    earlier, _collector.status = _collector.status, status
    if earlier is None:
        REGISTRY.register(_collector)


class _Collector:
    status: Status | None = None

    def describe(self) -> Iterator[Any]:
        """Returns empty metrics, so that registering does not call `collect` and query the job."""
        return _families(None)

    def collect(self) -> Iterator[Any]:
        try:
            status = self.status() if self.status else None
        except Exception:  # An error here would fail the whole scrape, with the job's own metrics.
            status = None
        return _families(status)


_collector = _Collector()


def _families(status: dict[str, Any] | None) -> Iterator[Any]:
    from prometheus_client.core import CounterMetricFamily, GaugeMetricFamily

    hangs = CounterMetricFamily(f"{_PREFIX}_hangs", "Verdicts in this process.", labels=["cause"])
    for cause, count in list(_hangs.items()):
        hangs.add_metric([cause], count)
    up = GaugeMetricFamily(f"{_PREFIX}_up", "1 if the job gave its status.", int(bool(status)))
    calls = CounterMetricFamily(
        f"{_PREFIX}_collectives", "Collectives that a rank has started.", labels=["rank"]
    )
    waits = GaugeMetricFamily(
        f"{_PREFIX}_wait_share", "Share of a rank's recent time spent in calls.", labels=["rank"]
    )
    cost = GaugeMetricFamily(
        f"{_PREFIX}_straggler_share",
        "Share of the other ranks' time spent waiting for this one.",
        labels=["rank"],
    )
    slowdowns = GaugeMetricFamily(
        f"{_PREFIX}_slowdown_share",
        "Share of their time that waiting ranks lose to one cause.",
        labels=["cause", "place"],
    )
    if status:
        for labels, share in _shares_by_cause(status["slowdowns"]).items():
            slowdowns.add_metric(labels, share)
        straggler = status["straggler"]
        if straggler:
            cost.add_metric([str(straggler["rank"])], straggler["share"])
        for each in _sample(status["ranks"], straggler["rank"] if straggler else None):
            if each["collectives"] is None:
                continue
            calls.add_metric([str(each["rank"])], each["collectives"])
            if each["wait_share"] is not None:
                waits.add_metric([str(each["rank"])], each["wait_share"])
    return iter((hangs, up, calls, waits, cost, slowdowns))


def _shares_by_cause(slowdowns: list[dict[str, Any]]) -> dict[tuple[str, str], float]:
    """Adds up slowdowns of one cause and place, as a scrape may hold each series only once."""
    shares: dict[tuple[str, str], float] = {}
    for each in slowdowns:
        labels = each["cause"], each["place"] or ""
        shares[labels] = shares.get(labels, 0) + each["share"]
    return shares


def _sample(ranks: list[dict[str, Any]], straggler: int | None) -> list[dict[str, Any]]:
    """Picks the same few ranks in every scrape, because each new label is a new series to store."""
    # The step is odd, so that it does not pick the same GPU of every host.
    step = -(-len(ranks) // _MOST_RANKS) | 1
    return [each for each in ranks if each["rank"] % step == 0 or each["rank"] == straggler]
