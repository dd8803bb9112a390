"""Functions of libraries that say what a thread is doing.

They are told by their code objects, in modules that are loaded. A name that only looks right proves
nothing.
"""

from __future__ import annotations

import inspect
import sys
from types import CodeType

from . import _state
from . import _torch_private as private

RAY_LOOP = "ray._private.worker:Worker.main_loop"
# The keys are the values of KnownCode, in csrc/core/model/call.h.
_FUNCTIONS = {
    1: (  # A debugger holds the thread. ipdb and the remote ones end up in pdb's.
        "pdb:Pdb.interaction",
        "pudb.debugger:Debugger.interaction",
        "pydevd:PyDB.do_wait_suspend",  # PyCharm and VS Code
    ),
    2: ("torch.futures:Future.wait", "torch.futures:wait_all", private.RUN_BACKWARD_CODE),
    3: ("torch.cuda:synchronize",),
    4: (RAY_LOOP,),
}
_told: dict[int, CodeType] = {}  # They must stay alive, or their addresses would be used again.


def code_of(path: str) -> CodeType | None:
    """For "module:Class.function". It imports nothing, and runs no lazy module's code."""
    module, _, names = path.partition(":")
    found: object = sys.modules.get(module)
    for name in names.split("."):
        found = inspect.getattr_static(found, name, None)
    found = found.__func__ if isinstance(found, staticmethod | classmethod) else found
    return getattr(inspect.unwrap(found), "__code__", None) if inspect.isfunction(found) else None


def tell_extension() -> None:
    """Of those that have been loaded since the last time."""
    for kind, paths in _FUNCTIONS.items():
        for code in filter(None, map(code_of, paths)):
            if id(code) not in _told:
                _told[id(code)] = code
                _state.native.know_code(id(code), kind)
