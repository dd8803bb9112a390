#pragma once

#include "core/model/rank_context.h"
#include "core/monitor/runtime.h"
#include "python/convert.h"

namespace watchdog {

// Each of these adds the functions of one file to the module. watchdog/_native.pyi has their types.
void bindBasic(pybind11::module_& module);
void bindC10d(pybind11::module_& module);
void bindDeclared(pybind11::module_& module);
void bindExits(pybind11::module_& module);
void bindHost(pybind11::module_& module);
void bindModel(pybind11::module_& module);
void bindRankContext(pybind11::module_& module);
void bindReplicas(pybind11::module_& module);
void bindSaves(pybind11::module_& module);
void bindSecrets(pybind11::module_& module);
void bindWorld(pybind11::module_& module);
void bindWrappers(pybind11::module_& module);

// Passes the runtime as the function's first argument. While the watchdog is off, the function is
// not called, and Python gets an empty result, such as None, False or 0.
template <typename Result, typename... Parameters>
auto whileRunning(Result (*function)(const Runtime&, Parameters...)) {
  return [function](Parameters... given) {
    const Runtime runtime = Runtime::current();
    return runtime ? function(runtime, std::forward<Parameters>(given)...) : Result();
  };
}

// Lets our threads call the functions of `module`, which is watchdog/_runtime/host.py.
void attachHost(pybind11::handle module, uint64_t mainThread);
// Keeps our threads out of Python from now on, because its shutdown kills any that want the GIL.
void closeHost();
// Runs `work` with the GIL on one of our native threads, which has no Python thread state.
void withGil(const std::function<void()>& work);
// Looks up a name in the attached module. This needs the GIL.
pybind11::object inPython(const char* name);

// This is set on the thread that installs the hooks which refuse saves after an NCCL abort. The
// verdict waits for that thread, which must therefore not wait for the verdict.
inline thread_local bool isPuttingUpGuards = false;

// Masks credentials in the texts that Python has gathered about this rank, and shortens them.
RankContext printableContext(RankContext context);

// Registers the values of secret-looking variables in the user's frames of this exception's
// traceback, because its text may quote them. This needs the GIL, and runs none of the job's code.
void noteVariablesBehind(PyObject* error);

} // namespace watchdog
