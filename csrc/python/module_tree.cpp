// Walks a model's modules as each step begins. The step before has pushed them out of the CPU's
// caches, so the walk is made once, and touches as little memory as it can.
#include <algorithm>
#include <unordered_set>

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

// Asks for the start of a dict's table, so that many modules' waits for memory overlap.
void prefetchTable(const py::object& mapping, int lines) {
  constexpr ptrdiff_t kLine = 64;
  if (PyDict_CheckExact(mapping.ptr()) && PyDict_GET_SIZE(mapping.ptr()) > 0) {
    const auto& dict = *reinterpret_cast<const PyDictObject*>(mapping.ptr());
    const void* table =
        dict.ma_values != nullptr ? static_cast<void*>(dict.ma_values) : dict.ma_keys;
    for (int line = 0; line < lines; ++line) {
      __builtin_prefetch(static_cast<const char*>(table) + (line * kLine));
    }
  }
}

struct Node {
  py::handle module;
  py::object children;
  py::object buffers;
  py::object parameters;
  py::object mode;
};

// Reads the next few modules, in passes that each fetch what the following one needs.
void readNodes(
    const py::list& modules, size_t from, const py::tuple& names, std::vector<Node>& nodes) {
  constexpr size_t kMostAtOnce = 32;
  nodes.clear();
  for (size_t at = from; at < std::min(modules.size(), from + kMostAtOnce); ++at) {
    PyObject* module = PyList_GET_ITEM(modules.ptr(), at);
    nodes.push_back({module});
    if (PyObject* attributes = PyObject_GenericGetDict(module, nullptr)) {
      prefetchTable(py::reinterpret_steal<py::object>(attributes), 8);
    } else {
      PyErr_Clear();
    }
  }
  for (Node& node : nodes) {
    const auto read = [&](int at) {
      return attributeOf(node.module, PyTuple_GET_ITEM(names.ptr(), at));
    };
    node = {node.module, read(0), read(1), read(2), read(3)};
  }
  for (const Node& node : nodes) {
    prefetchTable(node.children, 3);
    prefetchTable(node.parameters, 2);
  }
}

// `names` are those of the attributes that hold a Node's last four members.
py::tuple walkModules(
    const py::list& roots, const py::list& trained, const py::type& kind, const py::tuple& names) {
  if (names.size() != 4) {
    throw py::value_error("a module is read through four attributes");
  }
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
  std::vector<Node> nodes;
  for (size_t from = 0; from < modules.size(); from += nodes.size()) {
    readNodes(modules, from, names, nodes);
    for (const Node& node : nodes) {
      if (hasEntries(node.children) && parents.insert(node.module.ptr()).second) {
        forEachValue(node.children, [&](py::handle child) { modules.append(child); });
      }
      if (hasEntries(node.buffers)) {
        withBuffers.append(py::make_tuple(node.module, node.buffers));
      }
      forEachValue(node.parameters, [&](py::handle parameter) {
        if (!std::ranges::binary_search(known, parameter.ptr())) {
          untrained.append(parameter);
        }
      });
      modes.append(node.mode);
      if (PyObject_TypeCheck(node.module.ptr(), reinterpret_cast<PyTypeObject*>(kind.ptr())) != 0) {
        ofKind.append(node.module);
      }
    }
  }
  return py::make_tuple(modules, modes, withBuffers, untrained, ofKind);
}

} // namespace

void bindModuleTree(py::module_& module) {
  module.def("walk_modules", walkModules);
}

} // namespace watchdog
