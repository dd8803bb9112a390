#pragma once

#include <vector>

#include "core/model/report.h"
#include "core/model/shared.h"

// The ranks agree on each block of watchdog.step() in one round of votes. No rank changes its
// weights for good before the ruling Commit, which needs every rank to find no cause to skip.
//
//   all Ready ------------------------------------------------------> Commit, or Check
//   any cause -> Doomed -> all have stopped -> Stop -> all have left -> Skip, Resume or Split
namespace watchdog {

enum class Stance : uint8_t {
  Working, // The rank is inside the block.
  Ready, // The rank's calls have ended, and it waits for permission to run its optimizer.
  Failed, // The rank has left the block after an error, and can restore its earlier state.
  Abandoned, // The rank has left the block through an exception that it could not skip.
  Repaired, // The rank has put its state back after a skip, and replaced its failed backends.
  Last = Repaired,
};

// A Fingerprint hashes something that must be equal on `members` ranks, such as the calls that one
// step made on a group.
struct Fingerprint {
  uint64_t id = 0;
  uint64_t hash = 0;
  Rank members = 0; // With 0, the fingerprint counts as unequal whatever the other ranks send.
  uint64_t balance = 0; // The members' balances add up to 0 if their all_to_all splits fit.
  WATCHDOG_FIELDS(id, hash, members, balance)
};

// A rank may vote several times in a round, but never withdraws a cause for skipping the step.
struct Vote {
  uint64_t round = 0;
  Stance stance = Stance::Working;
  bool hasStopped = false; // The rank knows that the step failed, and has failed its pending calls.
  Shared<Report> cause; // This says why the step cannot take effect. A usual vote has none.
  std::vector<Fingerprint> fingerprints;
};

struct Ruling {
  enum class Kind : uint8_t {
    None,
    Doomed, // The step cannot take effect, so each rank must fail its calls in flight.
    Stop, // All ranks have failed their calls, so an abort can spoil nothing but the step.
    Commit, // This kind and the later ones end the round.
    Check, // All ranks are ready, but their fingerprints differ.
    Skip,
    Resume, // All ranks have abandoned the same step, so they are still together.
    Split, // The ranks are at different steps, or some of them cannot vote.
    Last = Split,
  };
  uint64_t round = 0;
  Kind kind = Kind::None;
  Shared<Report> cause;
  std::vector<uint64_t> unequal; // These are the ids of the fingerprints that differ.
  uint64_t nonce = 0; // After a skip, this keeps the new backends' keys apart in the store.

  bool endsRound() const {
    return kind >= Kind::Commit;
  }
};

} // namespace watchdog
