#pragma once

#include "core/diagnose/wait_graph.h"

namespace watchdog {

// What is worked out for every finding, whichever rule made it. In this order.

void findDivergences(const Job& job, Finding& finding);

// Decides who raises and which lanes fail.
void setScope(const WaitGraph& graph, Finding& finding);

Hint<Mistake> guessMistake(const Job& job, const Finding& finding);

} // namespace watchdog
