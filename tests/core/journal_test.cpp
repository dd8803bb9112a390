#include "core/record/journal.h"

#include <catch2/catch.hpp>

#include "core/base/text.h"

namespace watchdog {

TEST_CASE("The journal keeps each change of pace, and a bounded number", "[record]") {
  Journal journal;
  const auto step = [&](int batches) {
    for (int batch = 0; batch < batches; ++batch) {
      journal.noteBatch();
    }
    journal.noteStep();
    journal.noteStep(); // of a second optimizer
  };
  for (const int batches : {1, 1, 1, 2, 1, 1}) {
    step(batches);
  }
  const Progress progress = journal.read(0).progress;
  CHECK(progress.steps == 6);
  REQUIRE(progress.paces.size() == 3);
  CHECK(std::pair(progress.paces[1].step, progress.paces[1].batches) == std::pair(4UL, 5UL));
  for (int more = 0; more < 1000; ++more) {
    step(1 + (more % 2));
  }
  CHECK(journal.read(0).progress.paces.size() == 64);
}

TEST_CASE("A library's routine exceptions do not push out the user's", "[record]") {
  Journal journal;
  journal.noteException(
      0, {.type = "OwnError", .stack = {{.file = "train.py", .user = true}}, .callsBefore = 3});
  for (uint64_t key = 1; key < 1000; ++key) {
    journal.noteException(key, {.type = cat("Routine", key), .stack = {{.file = "library.py"}}});
  }
  const auto exceptions = journal.read(10).exceptions;
  REQUIRE(exceptions.size() == 32);
  CHECK(exceptions.front().type == "Routine999");
  CHECK(exceptions.back().type == "OwnError");
  CHECK(exceptions.back().callsSince == 7);
}

} // namespace watchdog
