"""Runs generated programs with and without the watchdog. Stock torch is the judge."""
