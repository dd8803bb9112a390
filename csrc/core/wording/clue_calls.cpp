#include <algorithm>

#include "core/model/torch_frames.h"
#include "core/wording/clues.h"
#include "core/wording/phrases.h"

namespace watchdog {
namespace {

// Returns "all_reduce at train.py:41".
std::string callAndPlace(const Job& job, const Involved& caller) {
  return nameOf(job, caller) + atPlaces(stackOf(job, caller));
}

const SignalHandler* handlerOf(const Job& job, const Involved& side) {
  for (const Frame& frame : stackOf(job, side)) {
    for (const SignalHandler& handler : job[side.rank].snapshot.rankContext->handlers) {
      if (frame.function == handler.function && frame.file == handler.file) {
        return &handler;
      }
    }
  }
  return nullptr;
}

bool isInBackward(const Stack& stack) {
  return std::ranges::any_of(stack, [](const Frame& each) {
    return contains(each.file, "/torch/autograd/") && contains(each.function, "backward");
  });
}

bool isRecompute(const Stack& stack) {
  const auto outer = std::ranges::find_if(stack, [](const Frame& each) {
    return each.file.ends_with(kCheckpointFile) &&
           (each.function == kRecomputeFunction || each.function == kReentrantRecomputeFunction);
  });
  // Reentrant checkpointing also runs an ordinary backward pass from the same function.
  return outer != stack.end() && !isInBackward({stack.begin(), outer});
}

// Says whether `skipper` has finished the backward pass in which `caller` is stuck.
bool hasEndedThatPass(const Job& job, const Involved& caller, const Involved& skipper) {
  const Snapshot& other = job[skipper.rank].snapshot;
  const uint64_t pass = job[caller.rank].snapshot.rankContext->progress.backwardPasses;
  return pass > 0 && other.rankContext->progress.backwardPasses == pass &&
         std::ranges::none_of(other.threads, isInBackward, &ThreadState::stack) &&
         isInBackward(stackOf(job, caller)) && !isInBackward(stackOf(job, skipper));
}

Clue skippedInBackward(const Job& job, const Involved& caller, Rank skipper) {
  const RankContext& context = *job[skipper].snapshot.rankContext;
  const std::string skipped =
      cat("Rank ", skipper, " has ended backward pass ", context.progress.backwardPasses,
          ", in which rank ", caller.rank, " still waits in ", opOf(caller));
  if (!context.withoutGradient.empty() && caller.call->signature.op == Op::AllReduce) {
    return {
        "no_gradient",
        cat(skipped, ". Rank ", skipper, " has no gradient for ", context.withoutGradient, '.'),
        "Use every parameter on every rank, or give DDP find_unused_parameters=True."};
  }
  return {"no_gradient", skipped + '.'};
}

// Looks for a reason why `side` makes a call that `other` does not.
std::optional<Clue> findInStack(const Job& job, const Involved& side, const Involved& other) {
  if (const SignalHandler* handler = handlerOf(job, side);
      handler != nullptr && handlerOf(job, other) == nullptr) {
    return Clue{
        "signal_handler",
        cat("Rank ", side.rank, "'s ", callAndPlace(job, side),
            " comes from its signal handler for ", handler->signal, ", ", handler->function, "()."),
        "A signal reaches each rank at another point. Let the handler only set a flag, all_reduce "
        "that in the training loop, and act there."};
  }
  if (isRecompute(stackOf(job, side)) && !isRecompute(stackOf(job, other))) {
    return Clue{
        "recompute",
        cat("Rank ", side.rank, "'s ", callAndPlace(job, side),
            " is a repeat: activation checkpointing recomputes that code in backward."),
        // The repeat may be right if the other rank is merely late.
        other.call != nullptr ? "Move the call out of the checkpointed code, or have every rank "
                                "that it needs recompute it too."
                              : ""};
  }
  if (hasEndedThatPass(job, side, other)) {
    return skippedInBackward(job, side, other.rank);
  }
  return std::nullopt;
}

// Says whether `side`, after its own mismatched call, has also made a call like that of `other`.
bool makesLater(const Job& job, const Involved& side, const Involved& other) {
  const LaneState* lane = laneOf(job, side);
  return lane != nullptr && std::ranges::any_of(lane->calls, [&](const Call& call) {
           return call.signature.matchKey() == other.call->signature.matchKey() &&
                  call.slot > side.call->slot;
         });
}

void addEarlierSizes(const Sides& sides, Clues& clues) {
  const LaneState* own = laneOf(sides.job, sides.odd);
  const LaneState* other = laneOf(sides.job, sides.usual);
  if (own == nullptr || other == nullptr || own->earlierSizes != other->earlierSizes ||
      sides.odd.call->signature.count == sides.usual.call->signature.count) {
    return;
  }
  if (const EarlierSizes& sizes = own->earlierSizes; sizes.least != sizes.most) {
    clues.push_back(
        {"varying_size",
         cat("The size at this line has varied, from ", sizes.least, " to ", sizes.most,
             " elements in the last ", sizes.calls,
             " calls, and the ranks agreed on each of them."),
         "Padding would only hide this: find out why the ranks are now at different items."});
  }
}

} // namespace

void addCallClues(const Sides& sides, Clues& clues) {
  const auto& [job, finding, odd, usual] = sides;
  if (usual.rank == kNoRank) {
    return;
  }
  for (const auto& found : {findInStack(job, odd, usual), findInStack(job, usual, odd)}) {
    if (found) {
      clues.push_back(*found);
      return;
    }
  }
  if (!finding.isPlainMismatch() || odd.call == nullptr || usual.call == nullptr) {
    return;
  }
  addModuleClues(sides, clues);
  if (finding.comesFromOneLine(job)) {
    addEarlierSizes(sides, clues);
  }
  if (makesLater(job, odd, usual) && makesLater(job, usual, odd)) {
    clues.push_back(
        {"another_order", cat("Both sides make both calls, in another order: rank ", odd.rank,
                              " has ", odd.call->signature.describe(), " first, and rank ",
                              usual.rank, ' ', usual.call->signature.describe(), '.')});
  }
}

} // namespace watchdog
