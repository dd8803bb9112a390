"""Lays out the wheel. Nothing is compiled here: an isolated build cannot see the user's torch.

collective_watchdog/             the folder watchdog/, out of the way of PyPI's watchdog
collective_watchdog/_sources/    CMakeLists.txt and csrc/, compiled on first use
collective_watchdog/_prebuilt/   the libraries in $WATCHDOG_PREBUILT, which `make wheel` sets
the files of packaging/          what makes `import watchdog` work, and its type stubs
"""

import os
import shutil
from pathlib import Path

from setuptools import Distribution, find_packages, setup
from setuptools.command.build_py import build_py

PACKAGE = "collective_watchdog"
PREBUILT = os.environ.get("WATCHDOG_PREBUILT")


class BinaryIfPrebuilt(Distribution):
    def has_ext_modules(self) -> bool:
        return bool(PREBUILT)


class BuildWithSources(build_py):
    def run(self) -> None:
        if self.editable_mode:  # The sources are used in place, and build_lib is thrown away.
            super().run()
            self._copy("packaging", Path(self.get_finalized_command("install").install_lib))
            return
        package = Path(self.build_lib, PACKAGE)
        # CMake globs, so a source file left over from an earlier build would be compiled too.
        shutil.rmtree(package, ignore_errors=True)
        super().run()
        self._copy("packaging", Path(self.build_lib))
        self._copy("csrc", package / "_sources" / "csrc")
        shutil.copyfile("CMakeLists.txt", package / "_sources" / "CMakeLists.txt")
        if PREBUILT:
            self._copy(PREBUILT, package / "_prebuilt")

    @staticmethod
    def _copy(folder: str, destination: Path) -> None:
        junk = shutil.ignore_patterns("__pycache__", ".*")
        shutil.copytree(folder, destination, ignore=junk, dirs_exist_ok=True)


setup(
    package_dir={PACKAGE: "watchdog"},
    packages=[PACKAGE, *(f"{PACKAGE}.{name}" for name in find_packages("watchdog"))],
    package_data={"": ["py.typed", "*.pyi", "*.html", "*.css", "*.js", "*.json"]},
    distclass=BinaryIfPrebuilt,
    cmdclass={"build_py": BuildWithSources},
)
