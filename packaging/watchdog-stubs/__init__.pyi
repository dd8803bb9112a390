# These stubs are partial, so type checkers still take `watchdog.events` and the like from PyPI's
# file-system library.
from collective_watchdog import *  # noqa: F403
