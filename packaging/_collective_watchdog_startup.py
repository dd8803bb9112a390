"""Runs at every start of Python, from collective_watchdog.pth, so it imports next to nothing.

It answers `import watchdog` with collective_watchdog and, under COLLECTIVE_WATCHDOG=1, starts the
watchdog as soon as torch has been imported.
"""

import os
import sys

TYPE_CHECKING = False
if TYPE_CHECKING:
    from collections.abc import Sequence
    from importlib.machinery import ModuleSpec
    from types import ModuleType

_PACKAGE = "collective_watchdog"


def install() -> None:
    if not any(isinstance(finder, _Finder) for finder in sys.meta_path):
        sys.meta_path.insert(0, _Finder())


def _is_wanted() -> bool:
    """Also for a value that means nothing, so that enable() says so."""
    word = os.environ.get("COLLECTIVE_WATCHDOG", "").strip().strip("\"'").strip().lower()
    return word not in ("", "0", "false", "off", "no")


class _Finder:
    def __init__(self) -> None:
        # Another import hook may search sys.meta_path in its turn, and so come back here.
        self._searching: set[str] = set()

    def find_spec(
        self, name: str, path: "Sequence[str] | None" = None, target: "ModuleType | None" = None
    ) -> "ModuleSpec | None":
        if name in self._searching:
            return None
        if name == "watchdog":
            return self._alias_spec()
        if name == "torch" and _is_wanted():
            spec = self._ask_other_finders(name)
            if spec is not None and spec.loader is not None:
                spec.loader = _StartAfterImport(spec)  # type: ignore[assignment]
            return spec
        return None

    def _alias_spec(self) -> "ModuleSpec | None":
        found = self._ask_other_finders("watchdog")
        if found is not None and found.origin is not None:
            api = os.path.join(os.path.dirname(found.origin), "observers", "api.py")
            if found.submodule_search_locations is None or not os.path.isfile(api):
                return None  # Not PyPI's library, so a checkout or the user's own module.
        if (package := self._ask_other_finders(_PACKAGE)) is None:
            return None
        alias = type(package)("watchdog", _Alias(), origin=package.origin)  # type: ignore[arg-type]
        alias.submodule_search_locations = [
            folder
            for spec in (package, found)
            if spec
            for folder in spec.submodule_search_locations or ()
        ]
        return alias

    def _ask_other_finders(self, name: str) -> "ModuleSpec | None":
        self._searching.add(name)  # Python holds its import lock, so no other thread sees this.
        try:
            for finder in sys.meta_path:
                if hasattr(finder, "find_spec") and (spec := finder.find_spec(name, None)):
                    return spec
            return None
        finally:
            self._searching.discard(name)


class _Alias:
    def create_module(self, spec: "ModuleSpec") -> None:
        """Asks for a placeholder: the import system would overwrite the true module's spec."""

    def exec_module(self, placeholder: "ModuleType") -> None:
        sys.modules["watchdog"] = __import__(_PACKAGE)


class _StartAfterImport:
    """Stands in for torch's loader until torch runs."""

    def __init__(self, spec: "ModuleSpec") -> None:
        assert spec.loader is not None
        self._spec, self._loader = spec, spec.loader

    def __getattr__(self, name: str) -> object:
        return getattr(self._loader, name)

    def exec_module(self, torch: "ModuleType") -> None:
        torch.__loader__ = self._spec.loader = self._loader
        self._loader.exec_module(torch)
        try:
            __import__(f"{_PACKAGE}._autostart", fromlist=["start"]).start()
        except Exception as error:  # An error here would leave torch half imported.
            print(f"collective-watchdog: not started: {error}", file=sys.stderr)
