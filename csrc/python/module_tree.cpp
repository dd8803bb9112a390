// Walks a model's modules as each step begins. The step before has pushed them out of the CPU's
// caches, so the walk is made once, and touches as little memory as it can.
#include <algorithm>
#include <unordered_set>
#include <utility>

#include "python/steps.h"

namespace py = pybind11;

namespace watchdog {
namespace {

// The generic look-up saves the detour through a class's __getattr__, which few modules need.
py::object attributeOf(py::handle module, py::handle name) {
  if (PyObject* found = PyObject_GenericGetAttr(module.ptr(), name.ptr())) {
    return py::reinterpret_steal<py::object>(found);
  }
  PyErr_Clear();
  return py::getattr(module, name, py::none()); // A frozen TorchScript module has no mode.
}

// TorchScript keeps a module's children and tensors in mappings that are no dicts.
template <typename Visit>
void forEachValue(const py::object& mapping, const Visit& visit) {
  const auto visitUnlessNone = [&](py::handle value) {
    if (!value.is_none()) {
      visit(value);
    }
  };
  if (PyDict_CheckExact(mapping.ptr())) {
    PyObject* value = nullptr;
    Py_ssize_t at = 0;
    for (Py_ssize_t left = PyDict_GET_SIZE(mapping.ptr());
         left > 0 && PyDict_Next(mapping.ptr(), &at, nullptr, &value) != 0; --left) {
      visitUnlessNone(value);
    }
  } else if (!mapping.is_none()) {
    for (const py::handle value : mapping.attr("values")()) {
      visitUnlessNone(value);
    }
  }
}

bool hasEntries(const py::object& mapping) {
  return !mapping.is_none() && py::len(mapping) > 0;
}

// Remembers the memory that a walk has read for each module, and asks for it early in the next
// walk, so that many modules' waits for memory overlap. The addresses are never dereferenced, so
// stale ones do no harm. Only a thread with the GIL may use this.
class Prefetcher {
 public:
  void begin() {
    std::swap(last_, lines_);
    lines_.clear();
    asked_ = 0;
  }

  void fetchAhead() {
    constexpr size_t kLinesAhead = 512;
    for (; asked_ < std::min(lines_.size() + kLinesAhead, last_.size()); ++asked_) {
      __builtin_prefetch(last_[asked_]);
    }
  }

  void note(const void* start, int lines) {
    constexpr ptrdiff_t kLine = 64;
    for (int line = 0; line < lines; ++line) {
      lines_.push_back(static_cast<const char*>(start) + (line * kLine));
    }
  }

  void noteDict(py::handle mapping, int linesOfTable) {
    note(mapping.ptr(), 1);
    if (PyDict_CheckExact(mapping.ptr()) && PyDict_GET_SIZE(mapping.ptr()) > 0) {
      const auto& dict = *reinterpret_cast<const PyDictObject*>(mapping.ptr());
      note(
          dict.ma_values != nullptr ? static_cast<void*>(dict.ma_values) : dict.ma_keys,
          linesOfTable);
    }
  }

  void noteObject(py::handle object) {
    note(object.ptr() - 2, 2); // Python keeps the address of an object's dict before the object.
    if (PyObject* attributes = PyObject_GenericGetDict(object.ptr(), nullptr)) {
      noteDict(py::reinterpret_steal<py::object>(attributes), 8);
    } else {
      PyErr_Clear();
    }
  }

  // A tensor's Python object begins with the address of its TensorImpl.
  void noteTensor(py::handle tensor) {
    note(tensor.ptr(), 1);
    if (std::cmp_greater(Py_TYPE(tensor.ptr())->tp_basicsize, sizeof(PyObject))) {
      note(*reinterpret_cast<void**>(tensor.ptr() + 1), 4);
    }
  }

 private:
  std::vector<const char*> lines_;
  std::vector<const char*> last_;
  size_t asked_ = 0;
};

// `names` are those of the attributes that hold a module's children, buffers, parameters and mode.
py::tuple walkModules(
    const py::list& roots, const py::list& trained, const py::type& kind, const py::tuple& names) {
  if (names.size() != 4) {
    throw py::value_error("a module is read through four attributes");
  }
  static Prefetcher memory;
  memory.begin();
  memory.fetchAhead();
  std::vector<PyObject*> known(
      PySequence_Fast_ITEMS(trained.ptr()), PySequence_Fast_ITEMS(trained.ptr()) + trained.size());
  std::ranges::sort(known);

  py::list modules;
  for (const py::handle root : roots) {
    modules.append(root);
  }
  py::list modes;
  py::list withBuffers;
  py::list untrained;
  py::list ofKind;
  std::unordered_set<PyObject*> parents; // A module may be its own descendant.
  for (size_t at = 0; at < modules.size(); ++at) {
    memory.fetchAhead();
    const py::handle module = PyList_GET_ITEM(modules.ptr(), at);
    const auto read = [&](int name) {
      return attributeOf(module, PyTuple_GET_ITEM(names.ptr(), name));
    };
    const py::object children = read(0);
    const py::object buffers = read(1);
    const py::object parameters = read(2);
    memory.noteObject(module);
    memory.noteDict(children, 3);
    memory.noteDict(buffers, 0);
    memory.noteDict(parameters, 2);
    if (hasEntries(children) && parents.insert(module.ptr()).second) {
      forEachValue(children, [&](py::handle child) { modules.append(child); });
    }
    if (hasEntries(buffers)) {
      withBuffers.append(py::make_tuple(module, buffers));
    }
    forEachValue(parameters, [&](py::handle parameter) {
      memory.noteTensor(parameter); // The block reads each parameter's state after the walk.
      if (!std::ranges::binary_search(known, parameter.ptr())) {
        untrained.append(parameter);
      }
    });
    modes.append(read(3));
    if (PyObject_TypeCheck(module.ptr(), reinterpret_cast<PyTypeObject*>(kind.ptr())) != 0) {
      ofKind.append(module);
    }
  }
  return py::make_tuple(modules, modes, withBuffers, untrained, ofKind);
}

} // namespace

void bindModuleTree(py::module_& module) {
  module.def("walk_modules", walkModules);
}

} // namespace watchdog
