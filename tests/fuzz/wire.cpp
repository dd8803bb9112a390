// fuzz_wire SEED ITERATIONS. Build it with -DWATCHDOG_SANITIZE=address. One seed is one run,
// always.
#include <charconv>
#include <iostream>

#include "wire_fuzzer.h"

namespace {

bool parse(std::string_view text, uint64_t& number) {
  const auto [end, error] = std::from_chars(text.begin(), text.end(), number);
  return error == std::errc() && end == text.end();
}

} // namespace

int main(int argc, char** argv) {
  uint64_t seed = 0;
  uint64_t iterations = 0;
  if (argc != 3 || !parse(argv[1], seed) || !parse(argv[2], iterations)) {
    std::cerr << "usage: fuzz_wire SEED ITERATIONS (two whole numbers)\n";
    return 2;
  }
  watchdog::fuzz::WireFuzzer fuzzer(seed);
  for (uint64_t input = 1; input <= iterations; ++input) {
    try {
      fuzzer.tryOneInput();
    } catch (const std::exception& error) {
      std::cerr << "seed " << seed << ", input " << input << ": " << error.what() << '\n';
      return 1;
    }
  }
  const auto& tally = fuzzer.tally;
  std::cout << tally.refused << " refused, " << tally.decoded << " decoded, " << tally.notices
            << " notices";
  for (const auto& [cause, count] : tally.verdicts) {
    std::cout << ", " << count << ' ' << watchdog::causeName(cause);
  }
  std::cout << '\n';
}
