from collective_watchdog.run import *  # noqa: F403
