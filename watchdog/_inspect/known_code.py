"""Tells the core which library functions show what a thread is doing, such as saving.

They are told by their code objects, in modules that are loaded. A name that only looks right proves
nothing.
"""

import inspect
import sys
import traceback
from types import CodeType

from .. import _native as native
from .._base.frames import innermost_frames
from .._native import KnownCode
from .._torch import private
from .prompts import can_be_typed_into
from .savers import SAVERS

RAY_LOOP = "ray._private.worker:Worker.main_loop"
# A thread inside these is at a debugger's prompt. ipdb and remote debuggers use pdb's function.
_PROMPTS = ("pdb:Pdb.interaction", "pudb.debugger:Debugger.interaction")
_NOTEBOOK_PROMPT = "ipykernel.kernelbase:Kernel.raw_input"
_FUNCTIONS = {
    # PyCharm and VS Code use pydevd, which stops a thread only while they are connected.
    KnownCode.DEBUGGER: (*_PROMPTS, "pydevd:PyDB.do_wait_suspend"),
    KnownCode.AWAITS_FUTURE: (
        "torch.futures:Future.wait",
        "torch.futures:wait_all",
        private.RUN_BACKWARD_CODE,
    ),
    KnownCode.AWAITS_DEVICE: ("torch.cuda:synchronize",),
    KnownCode.AWAITS_STREAM: (
        "torch.cuda:Event.synchronize",
        "torch.cuda:Stream.synchronize",
        "torch.accelerator:synchronize",
    ),
    KnownCode.AWAITS_TASK: (RAY_LOOP,),
    KnownCode.SAVES: SAVERS,
}
# This has the code objects whose addresses the core knows. They must stay alive, or another object
# could get the same address.
_told: dict[int, tuple[CodeType, KnownCode]] = {}


def code_of(path: str) -> CodeType | None:
    """Returns the code of "module:Class.function" if that is loaded. It imports and runs
    nothing."""
    module, _, names = path.partition(":")
    found: object = sys.modules.get(module)
    for name in names.split("."):
        found = inspect.getattr_static(found, name, None)
    found = found.__func__ if isinstance(found, staticmethod | classmethod) else found
    return getattr(inspect.unwrap(found), "__code__", None) if inspect.isfunction(found) else None


def tell_extension() -> None:
    """Registers the functions of newly loaded libraries, and debuggers that have changed state."""
    unattended = _unattended_prompts()
    for kind, paths in _FUNCTIONS.items():
        for code in filter(None, map(code_of, paths)):
            known = code, KnownCode.NONE if code in unattended else kind
            if _told.get(id(code)) != known:
                _told[id(code)] = known
                native.know_code(id(code), known[1])


def _unattended_prompts() -> set[CodeType]:
    """Returns the debugger prompts that nobody can type into, such as a forgotten breakpoint()."""
    prompts, in_notebook = set(filter(None, map(code_of, _PROMPTS))), code_of(_NOTEBOOK_PROMPT)
    attended, held = set(), set()
    for innermost in innermost_frames().values() if prompts else ():
        frames = [frame for frame, _ in traceback.walk_stack(innermost)]
        asks_notebook = any(frame.f_code is in_notebook for frame in frames)
        reads_socket = frames[0].f_code is code_of("socket:SocketIO.readinto")
        read = native.variable_of(frames[0], "self") if reads_socket else None
        for frame in (it for it in frames if it.f_code in prompts):
            held.add(frame.f_code)
            if asks_notebook or can_be_typed_into(native.variable_of(frame, "self"), read):
                attended.add(frame.f_code)
    return held - attended
