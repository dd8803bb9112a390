"""Runs stubtest on watchdog/_native.pyi. The module that it describes is made by the loader."""

import sys

from mypy import stubtest

from watchdog._build import load_native

load_native()
sys.exit(stubtest.test_stubs(stubtest.parse_options(["watchdog._native", *sys.argv[1:]])))
