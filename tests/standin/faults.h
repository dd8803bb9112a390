// Faults that a test turns on by setting a variable to 1. README.md describes each.
#pragma once

namespace standin {

struct Faults {
  bool abortHangs;
  bool abortReleasesPeers;
  bool graphHoldsCommunicator;
  bool graphsRefuseWrites;
  bool mismatchCompletes;
  bool queryBlocks;
  bool remoteError;
  bool splitSharesResources;
};

// The variables are read once, since getenv on a stream's thread would race with a setenv.
const Faults& faults();

} // namespace standin
