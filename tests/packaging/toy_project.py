"""The real loader around a toy extension and a fake torch, so that a build takes a second."""

import os
import shutil
import subprocess
import sys
from pathlib import Path

CHECKOUT = Path(__file__).resolve().parents[2]
LOAD = "from watchdog._build import load_native; print(load_native().answer)"

CMAKE = """
cmake_minimum_required(VERSION 3.22)
project(toy LANGUAGES CXX)
add_library(_native MODULE csrc/toy.cpp)
target_include_directories(_native PRIVATE ${WATCHDOG_PYTHON_INCLUDE_DIRS})
target_compile_definitions(_native PRIVATE ABI="${WATCHDOG_ABI}")
set_target_properties(_native PROPERTIES PREFIX "")
"""

SOURCE = """
#include <Python.h>
static PyModuleDef definition = {PyModuleDef_HEAD_INIT, "_native", ABI, -1};
PyMODINIT_FUNC PyInit__native() {
  PyObject* module = PyModule_Create(&definition);
  PyModule_AddIntConstant(module, "answer", %s);
  return module;
}
"""

TORCH = """
from types import SimpleNamespace
__version__ = {version!r}
version = SimpleNamespace(git_version="0", debug=False, cuda=None)
distributed = SimpleNamespace(
    is_available=lambda: {distributed}, is_gloo_available=lambda: True, is_nccl_available=bool
)
def compiled_with_cxx11_abi():
    return True
"""


def clean_environment(**changes):
    ours = ("COLLECTIVE_WATCHDOG", "PYTHONPATH", "LD_PRELOAD")
    kept = {name: value for name, value in os.environ.items() if not name.startswith(ours)}
    return kept | {name: str(value) for name, value in changes.items()}


class ToyProject:
    def __init__(self, root):
        self.root, self.cache = root, root / "cache"
        package = root / "watchdog"
        for part in ("_build", "_cli"):
            shutil.copytree(CHECKOUT / "watchdog" / part, package / part)
        (package / "__init__.py").touch()
        (root / "CMakeLists.txt").write_text(CMAKE)
        (root / "csrc").mkdir()
        (root / "torch").mkdir()
        self.set_answer(42)
        self.set_torch("2.13.0")

    def set_answer(self, expression):
        (self.root / "csrc/toy.cpp").write_text(SOURCE % expression)

    def set_torch(self, version, distributed=True):
        text = TORCH.format(version=version, distributed=distributed)
        (self.root / "torch/__init__.py").write_text(text)

    def libraries(self):
        return sorted(self.cache.glob("*.so"))

    def start(self, code=LOAD, **variables):
        variables.setdefault("COLLECTIVE_WATCHDOG_CACHE_DIR", self.cache)
        return subprocess.Popen(
            [sys.executable, "-B", "-c", code],
            cwd=self.root,
            env=clean_environment(TMPDIR=self.root, **variables),
            stdout=subprocess.PIPE,
            stderr=subprocess.PIPE,
            text=True,
            start_new_session=True,
        )

    def run_together(self, count, code=LOAD, **variables):
        processes = [self.start(code, **variables) for _ in range(count)]
        try:
            outputs = [process.communicate(timeout=90) for process in processes]
        finally:
            for process in processes:
                process.kill()
                process.wait()
        return [
            subprocess.CompletedProcess(code, process.returncode, *output)
            for process, output in zip(processes, outputs, strict=True)
        ]

    def run(self, code=LOAD, **variables):
        return self.run_together(1, code, **variables)[0]
