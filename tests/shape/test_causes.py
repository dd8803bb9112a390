"""What must agree with the table in csrc/core/model/causes.h."""

import re
from pathlib import Path

import pytest

import watchdog
from watchdog._build import load_core

DOCS = Path(__file__).resolve().parents[2] / "docs"


@pytest.fixture(scope="module")
def error_of_cause():
    return dict(load_core().causes())


def test_the_error_classes_are_those_of_the_table(error_of_cause):
    public = {name: getattr(watchdog, name) for name in watchdog.__all__}
    kinds = {name for name, it in public.items() if it in watchdog.HangError.__subclasses__()}
    assert kinds == set(error_of_cause.values())


def test_the_docs_list_each_cause_with_its_error(error_of_cause):
    rows = re.findall(r"^\| \[?`(\w+)`\S* \| `(\w+Error)` ", (DOCS / "causes.md").read_text(), re.M)
    assert sorted(rows) == sorted(error_of_cause.items())
