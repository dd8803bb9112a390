#include "core/base/secrets.h"

#include <algorithm>
#include <atomic>
#include <utility>
#include <vector>

#include "core/base/secret_names.h"
#include "core/base/text.h"

namespace watchdog {
namespace {

// A shorter secret is not searched for, because it would also match inside ordinary words.
constexpr size_t kShortestKnownSecret = 6;
constexpr size_t kMostKnownSecrets = 512;
// A value is judged by at most this many bytes, which keeps the search linear in the text.
constexpr size_t kLookAhead = 256;
constexpr std::string_view kBlanks = " \t\r\n";

// The list only grows and is never freed, so any thread can read it without a lock, also in a fork.
struct KnownSecret {
  std::string value;
  const KnownSecret* next = nullptr;
};
std::atomic<const KnownSecret*> knownSecrets{nullptr};

void addKnownSecret(std::string_view value) {
  size_t count = 0;
  for (const KnownSecret* each = knownSecrets; each != nullptr; each = each->next, ++count) {
    if (each->value == value) {
      return;
    }
  }
  if (value.size() >= kShortestKnownSecret && count < kMostKnownSecrets) {
    auto* added = new KnownSecret{std::string(value), knownSecrets};
    while (!knownSecrets.compare_exchange_weak(added->next, added)) {
    }
  }
}

bool isOneOf(std::string_view letters, char letter) {
  return letters.find(letter) != std::string_view::npos;
}

bool isQuote(char letter) {
  return letter == '"' || letter == '\'';
}

bool isWordLetter(char letter) {
  return isNameLetter(letter) || letter == '-';
}

// Returns one byte for each byte of a line of Python: the quote of the string that it is in, '#' in
// a comment, and else 0. A closing quote counts as in its string, and an opening one does not.
std::string enclosuresOf(std::string_view source) {
  std::string enclosures(source.size(), 0);
  char open = 0;
  bool isEscaped = false;
  for (size_t at = 0; at < source.size(); ++at) {
    const char letter = source[at];
    enclosures[at] = open;
    if (open == 0 && (isQuote(letter) || letter == '#')) {
      open = letter;
    } else if (isQuote(open) && letter == open && !isEscaped) {
      open = 0;
    }
    isEscaped = letter == '\\' && !isEscaped;
  }
  return enclosures;
}

class SecretFinder {
 public:
  SecretFinder(std::string_view text, TextKind kind)
      : text_(text),
        isSource_(kind == TextKind::Source),
        enclosures_(isSource_ ? enclosuresOf(text) : ""),
        hidden_(text.size()) {
    findLoginsInUrls();
    findBetween("PRIVATE KEY-----", "-----END");
    findBetween("hooks.slack.com/", " ");
    findBetween("/api/webhooks/", " ");
    findByWords();
  }

  void findKnown(std::string_view secret) {
    for (size_t at = 0; (at = find(secret, at)) < text_.size(); at += secret.size()) {
      hide(at, at + secret.size());
    }
  }

  template <typename Visit>
  void forEachPiece(const Visit& visit) const {
    for (size_t start = 0, end = 0; start < text_.size(); start = end) {
      end = skip(start, [&](size_t at) { return hidden_[at] == hidden_[start]; });
      visit(text_.substr(start, end - start), hidden_[start]);
    }
  }

 private:
  char letter(size_t at) const {
    return at < text_.size() ? text_[at] : '\0';
  }
  bool isInCode(size_t at) const {
    return at < enclosures_.size() && enclosures_[at] == 0;
  }
  bool closesString(size_t at) const {
    return at < enclosures_.size() && isQuote(text_[at]) && enclosures_[at] == text_[at] &&
           text_[at - 1] != '\\';
  }

  // Returns the first position from `at` on that fails the test, or else the end of the text.
  template <typename Test>
  size_t skip(size_t at, const Test& test) const {
    while (at < text_.size() && test(at)) {
      ++at;
    }
    return at;
  }
  size_t skipAny(size_t from, std::string_view letters) const {
    return skip(from, [&](size_t at) { return isOneOf(letters, text_[at]); });
  }
  // memmem takes linear time, which string_view::find does not.
  size_t find(std::string_view part, size_t from) const {
    const void* found = from < text_.size()
                            ? memmem(&text_[from], text_.size() - from, part.data(), part.size())
                            : nullptr;
    return found != nullptr ? static_cast<const char*>(found) - text_.data() : text_.size();
  }
  void hide(size_t start, size_t end) {
    std::fill_n(hidden_.begin() + static_cast<ptrdiff_t>(start), end - start, true);
  }

  // In source, "{token}", "$TOKEN" and "%s" only say where a value will go.
  bool isPlaceholder(std::string_view value) const {
    return isSource_ && (value.starts_with('$') || value.ends_with("%s") ||
                         (contains(value, "{") && (value.ends_with('}') || value[0] == '{')));
  }

  void findBetween(std::string_view opening, std::string_view closing) {
    for (size_t end = 0; (end = find(opening, end)) < text_.size();) {
      const size_t start = end + opening.size();
      end = skip(start, [&](size_t at) {
        return !isQuote(text_[at]) && !text_.substr(at).starts_with(closing);
      });
      hide(start, end);
    }
  }

  void findLoginsInUrls() {
    for (size_t start = find("://", 0) + 3; start < text_.size();) {
      const size_t next = find("://", start);
      const size_t end = skip(start, [&](size_t at) {
        return at < next && !isOneOf(kBlanks, text_[at]) && !closesString(at);
      });
      const std::string_view login = loginIn(text_.substr(start, end - start));
      if (const size_t colon = login.find(':'); !isPlaceholder(login.substr(colon + 1))) {
        // The user's name is hidden too, because it may be a token.
        hide(start, start + login.size());
      }
      start = next + 3;
    }
  }

  // Returns a URL's "user:password", in which people often leave "/" and "@" unescaped.
  static std::string_view loginIn(std::string_view url) {
    const std::string_view authority = url.substr(0, url.find_first_of("/?#"));
    const size_t colon = authority.find(':');
    const bool hasOddPassword =
        colon != std::string_view::npos && !contains(authority, "@") && url[0] != '[' &&
        authority.find_first_not_of("0123456789", colon + 1) != std::string_view::npos;
    const size_t end = (hasOddPassword ? url : authority).rfind('@');
    return url.substr(0, end == std::string_view::npos ? 0 : end);
  }

  void findByWords() {
    const auto isInWord = [&](size_t at) { return isWordLetter(text_[at]); };
    const auto isInToken = [&](size_t at) { return isInWord(at) || text_[at] == '.'; };
    for (size_t start = 0, end = 0; start < text_.size(); start = end) {
      end = skip(start, isInWord);
      const std::string_view word = text_.substr(start, end - start);
      // Two formats have dots in them: Google's access tokens, and JSON web tokens.
      const bool hasDots = word == "ya29" || word.starts_with("eyJ");
      const size_t ahead =
          skip(end, [&](size_t at) { return at < end + kLookAhead && hasDots && isInToken(at); });
      if (word.empty()) {
        ++end;
      } else if (!isInCode(start) && hasTokenFormat(text_.substr(start, ahead - start))) {
        end = hasDots ? skip(end, isInToken) : end;
        hide(start, end);
      } else {
        end = hideValueOf(start, end);
      }
    }
  }

  // Hides any secret that the name at start..end introduces, and returns where to go on.
  size_t hideValueOf(size_t start, size_t end) {
    const std::string_view name = text_.substr(start, end - start);
    const size_t sign = skipAny(skipAny(end, "\\\"']"), " ");
    const char before = letter(start - 1);
    if (name == "Bearer" && letter(end) == ' ') {
      return hideValue(Secrecy::Token, skipAny(end, " "), end);
    }
    if (const size_t hiddenTo = hideArgumentOf(start, end); hiddenTo != end) {
      return hiddenTo;
    }
    const bool isOption = name.starts_with("--");
    if (!isOption && !isOneOf("=:,(", letter(sign))) {
      return end;
    }
    const Secrecy secrecy = secrecyOf(name);
    if (secrecy == Secrecy::None) {
      return end;
    }
    if ((before == '?' || before == '&') && letter(end) == '=') {
      return hideValue(Secrecy::Certain, end + 1, end, "&#");
    }
    // A comma introduces a secret in setdefault("HF_TOKEN", "..."), but not in ["token", "label"].
    if (letter(sign) == ',') {
      const bool opensPair = letter(start - (letter(start - 2) == 'b' ? 3 : 2)) == '(';
      const bool isPair = isQuote(letter(end)) && (isOption || opensPair) && name != "token";
      constexpr std::string_view kDefault = "default=";
      const size_t next = skipAny(sign + 1, " ");
      const size_t value = next + (text_.substr(next).starts_with(kDefault) ? kDefault.size() : 0);
      return isPair ? hideLiterals(secrecy, value, end) : end;
    }
    const size_t value = skipAny(skipAny(pastAnnotation(sign), "=:>"), " ");
    // Brackets hold the secret in auth=("me", "...") and in HTTPBasicAuth("me", "...").
    if (letter(value) == '(') {
      return secrecy == Secrecy::Certain ? hideLiterals(secrecy, value + 1, end) : end;
    }
    return isOption && letter(value) == '-' ? end : hideValue(secrecy, value, end);
  }

  // Commands take credentials under names that do not say so, as in `curl -u me:...`. If the word
  // at start..end is such an option, this hides its argument and returns its end, or else `end`.
  size_t hideArgumentOf(size_t start, size_t end) {
    const std::string_view word = text_.substr(start, end - start);
    const size_t next = skipAny(end, " \"',");
    const size_t from = start - std::min(start, kLookAhead);
    const auto follows = [&](std::string_view command) {
      return contains(text_.substr(from, start - from), command);
    };
    if (word.starts_with("-p") && word.size() > 2 && follows("mysql")) {
      return hideValue(Secrecy::Certain, start + 2, end);
    }
    if (next == end) {
      return end;
    }
    if ((word == "-p" && (follows("sshpass") || follows("login"))) ||
        ((word == "-u" || word == "--user") && follows("curl"))) {
      return hideValue(Secrecy::Certain, next, end);
    }
    const bool mayPrecedeKey = word == "login" || word == "Token" || word.ends_with("_key");
    return mayPrecedeKey ? hideValue(Secrecy::Possible, next, end) : end;
  }

  // Skips a type annotation: in `password: str = "..."`, returns the position of "=" given ":".
  size_t pastAnnotation(size_t sign) const {
    const size_t next = skip(sign + 1, [&](size_t at) {
      return at < sign + kLookAhead && (isNameLetter(text_[at]) || isOneOf(" .[]|", text_[at]));
    });
    return letter(sign) == ':' && isInCode(sign) && letter(next) == '=' ? next : sign;
  }

  // Returns the position of the quote if a string literal such as b"..." begins here, or npos.
  size_t openingQuote(size_t at) const {
    const size_t quote =
        skip(at, [&](size_t each) { return each < at + 2 && isOneOf("bfru\\", text_[each]); });
    return isQuote(letter(quote)) && !closesString(quote) ? quote : std::string_view::npos;
  }

  // Hides string literals that are separated by commas.
  size_t hideLiterals(Secrecy secrecy, size_t at, size_t resume) {
    while (openingQuote(at) != std::string_view::npos) {
      const size_t end = hideValue(secrecy, at, resume);
      if (end == std::exchange(resume, end) || letter(end + 1) != ',') {
        break;
      }
      at = skipAny(end + 2, " ");
    }
    return resume;
  }

  // Hides the value at `start` and returns its end, or returns `resume` if it is no secret.
  size_t hideValue(Secrecy secrecy, size_t start, size_t resume, std::string_view stops = "") {
    const size_t opening = openingQuote(start);
    const bool isQuoted = opening != std::string_view::npos;
    if (!isQuoted && isInCode(start)) {
      return resume;
    }
    const auto isInValue = [&](size_t at) {
      const char own = text_[at];
      if (isQuoted) {
        return own != text_[opening] || (text_[at - 1] == '\\' && text_[opening - 1] != '\\');
      }
      return !closesString(at) && !isOneOf(stops, own) &&
             (secrecy == Secrecy::Header ? own != '\n' : !isOneOf(kBlanks, own));
    };
    start = isQuoted ? opening + 1 : start;
    size_t end = skip(start, [&](size_t at) { return at < start + kLookAhead && isInValue(at); });
    // Punctuation after an unquoted value belongs to the sentence.
    if (end < start + kLookAhead && !isQuoted) {
      while (end > start && isOneOf(",;)]\"'", text_[end - 1])) {
        --end;
      }
    }
    const std::string_view value = text_.substr(std::min(start, text_.size()), end - start);
    if (!isSecretValue(secrecy, value) || isPlaceholder(value)) {
      return resume;
    }
    end = value.size() < kLookAhead ? end : skip(end, isInValue);
    hide(start, end);
    return end;
  }

  std::string_view text_;
  bool isSource_;
  std::string enclosures_;
  std::vector<bool> hidden_;
};

// HTTP libraries quote a URL's origin and path apart in their errors, so each is masked alone.
void addPartsOfUrl(std::string_view url) {
  constexpr size_t kShortestPath = 12;
  const size_t path = std::min(url.find_first_of("/?", url.find("://") + 3), url.size());
  addKnownSecret(url.substr(0, path));
  for (const std::string_view part : split(url.substr(path), '?')) {
    if (part.size() >= kShortestPath) {
      addKnownSecret(part);
    }
  }
}

} // namespace

std::string maskSecrets(std::string_view text, TextKind kind) {
  SecretFinder finder(text, kind);
  for (const KnownSecret* each = knownSecrets; each != nullptr; each = each->next) {
    finder.findKnown(each->value);
  }
  std::string masked;
  finder.forEachPiece(
      [&](std::string_view piece, bool isSecret) { masked += isSecret ? "***" : piece; });
  return masked;
}

bool isSecretName(std::string_view name) {
  return secrecyOf(name) >= Secrecy::Certain;
}

void noteVariable(std::string_view name, std::string_view value) {
  const Secrecy secrecy = secrecyOf(name);
  // Variables such as OPENAI_KEY hold credentials, and those such as SORT_KEY hold plain words.
  const bool isKey =
      secrecy == Secrecy::Possible &&
      value.find_first_not_of("0123456789") != std::string_view::npos &&
      value.find_first_not_of("abcdefghijklmnopqrstuvwxyz_./") != std::string_view::npos;
  if (isKey || isSecretValue(secrecy, value)) {
    for (const std::string_view line : split(value, '\n')) {
      addKnownSecret(trim(line));
    }
    if (value.starts_with("http") && contains(value, "://")) {
      addPartsOfUrl(value);
    }
  }
  SecretFinder(value, TextKind::Prose).forEachPiece([](std::string_view piece, bool isSecret) {
    // A piece with no colon or digit is most likely the name of a user, as in ssh://ubuntu@host.
    if (isSecret && piece.find_first_of(":0123456789") != std::string_view::npos) {
      addKnownSecret(piece.substr(piece.find(':') + 1));
    }
  });
}

} // namespace watchdog
