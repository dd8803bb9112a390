// Fills the current folder with conversations for libFuzzer to start from.
#include <fstream>

#include "conversation.h"

int main() {
  for (uint64_t seed = 0; seed < 200; ++seed) {
    std::ofstream file("seed-" + std::to_string(seed), std::ios::binary);
    if (!(file << watchdog::fuzz::sampleConversation(seed) << std::flush)) {
      return 1;
    }
  }
}
