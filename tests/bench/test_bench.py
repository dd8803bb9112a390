"""The benchmark runs, and says what it should. Its figures are not tested."""

import json
import subprocess
import sys

import pytest

from bench.figures import Figure
from bench.stats import median


def measure(part, backend, *arguments):
    command = [sys.executable, "-m", "bench", part, "--quick", *arguments]
    done = subprocess.run(
        command, env=backend.environment(), capture_output=True, text=True, timeout=240
    )
    assert done.returncode == 0, done.stdout + done.stderr
    return done.stdout


def test_a_quick_part_prints_its_table_and_replaces_only_its_own_results(gloo, tmp_path):
    results = tmp_path / "results.json"
    results.write_text(json.dumps({"soak": "kept", "calls": "replaced"}))
    table = measure("calls", gloo, "--out", tmp_path, "--standin", tmp_path / "absent")
    assert "Gloo, 60 frames: watchdog adds" in table
    saved = json.loads(results.read_text())
    assert saved["soak"] == "kept"
    assert (saved["calls"]["quick"], saved["calls"]["details"]["nccl"]) == (True, "absent")


@pytest.mark.standin
def test_calls_are_measured_on_the_default_nccl_backend(nccl, tmp_path):
    assert "NCCL (stand-in), async: Flight Recorder adds" in measure(
        "calls", nccl, "--out", tmp_path
    )


def test_each_hook_gets_a_row_with_two_inputs(gloo, tmp_path):
    table = measure("hooks", gloo, "--out", tmp_path, "--standin", tmp_path / "absent")
    rows = json.loads((tmp_path / "results.json").read_text())["hooks"]["details"]["micros"]
    assert {"`item()`", "`send` and `recv`, two ranks"} < set(rows)
    assert any("`.pth`" in name for name in rows)
    for name, inputs in rows.items():
        small, large = inputs
        assert f"| {name} | {small} | " in table
        assert min(inputs[large][0].values()) > 0


@pytest.mark.parametrize(
    ("count", "interval"), [(5, (None, None)), (6, (1, 6)), (20, (6, 15)), (100, (40, 61))]
)
def test_the_interval_of_a_median_is_that_of_the_sign_test(count, interval):
    assert median(range(count, 0, -1)) == ((count + 1) / 2, *interval)


def test_a_figure_says_by_how_much_it_misses_its_target():
    assert Figure("cost", 1.5, 1.4, 1.6, "us", target=1).outcome == "MISSED by 0.5 us"
    assert Figure("cost", 0.9, 0.8, 1.1, "us", target=1).outcome == "met, within noise"
