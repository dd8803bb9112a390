#pragma once

#include <cstdint>
#include <string_view>

namespace watchdog {

// What the name of a variable, an option or a header says about its value.
enum class Secrecy : uint8_t {
  None,
  Possible, // `key`: secret only if the value looks generated, or stands in a URL's query
  Token, // secret unless the value looks like a token of a language model
  Certain, // `password`, `api_key`
  Header, // `Authorization`, `Cookie`: secret, and the value may have several words
};

Secrecy secrecyOf(std::string_view name);

// Whether a value that is given to such a name is a credential.
bool isSecretValue(Secrecy secrecy, std::string_view value);

// Whether a word has the form of a well-known service's token, such as hf_... or AKIA...
bool hasTokenFormat(std::string_view word);

} // namespace watchdog
