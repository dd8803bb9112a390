#include "python/secrets.h"

#include <unistd.h>

#include "core/base/secrets.h"
#include "core/base/text.h"

namespace watchdog {
namespace {

// Python changes the environment under the GIL, so only a thread that holds the GIL may read it.
void noteEnvironment() {
  for (char** entry = environ; entry != nullptr && *entry != nullptr; ++entry) {
    const std::string_view variable = *entry;
    const size_t sign = variable.find('=');
    noteVariable(variable.substr(0, sign), variable.substr(sign + 1));
  }
}

} // namespace

void bindSecrets(pybind11::module_& module) {
  noteEnvironment();
  module.def("note_environment", noteEnvironment);
  module.def("note_variable", [](const std::string& name, const std::string& value) {
    noteVariable(name, value);
  });
  module.def("mask_secrets", [](const std::string& text, bool isSource) {
    return pybind11::bytes(maskSecrets(text, isSource ? TextKind::Source : TextKind::Prose));
  });
}

} // namespace watchdog
