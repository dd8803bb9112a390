#pragma once

#include "core/coordinator/clocks.h"
#include "core/coordinator/fences.h"
#include "core/coordinator/inquirer.h"
#include "core/coordinator/judge.h"
#include "core/coordinator/last_calls.h"
#include "core/coordinator/order_check.h"
#include "core/coordinator/relays.h"
#include "core/coordinator/standstills.h"
#include "core/coordinator/status_requests.h"
#include "core/coordinator/tally.h"

namespace watchdog {

// Decides for the whole job what is wrong. Heartbeats are small and may be stale, so what they
// suggest is only a suspicion. An inquiry then gets a fresh snapshot from every rank, and only a
// finding that both agree on becomes a warning or an error. This class only routes messages and
// ticks to its parts. All of them run on the monitor's thread, and none opens a socket or times
// anything by a clock of its own.
class Coordinator {
 public:
  Coordinator(Transport& transport, const Identity& self) : roster(transport, self) {}

  // Call this once a rank's connection has been accepted, to bring that rank up to date.
  void onJoined(PeerId peer, Millis now);
  void onMessage(PeerId peer, Message message, Millis now);
  void tick(Millis now);
  // Returns whether other ranks wait for the coordinator, so that it must tick more often.
  bool isBusy() const;
  // Returns whether the coordinator has nothing to do until a rank reports, so that it may sleep.
  bool isCalm() const;

  // Stores the acting coordinator's state, so that this standby rank can take over if that dies.
  void inherit(Handover handover, Millis now);
  // Logs any pending lines, and returns whether a standby rank could take over as coordinator now.
  bool canLeave(Millis now);

  Roster roster;
  Succession succession{roster};
  JobLog log{roster};
  Warnings warnings{roster, succession, log};
  Verdicts verdicts{roster, succession};

 private:
  void onStatus(Rank rank, Status&& status, Millis now);
  void beginInquiryIfDue(Millis now);
  void beginInquiry(const Finding* suspicion, int repeats, Millis now);
  void concludeInquiry(Millis now);
  void issueRelayed(Millis now);

  Pacing pacing_{roster.worldSize()};
  Inquirer inquirer_{roster};
  DigestBoard digests_{roster, log};
  OrderCheck orderCheck_{roster, log};
  Fences fences_{roster, digests_};
  LastCalls lastCalls_{roster};
  ClockLags clockLags_;
  Slowdowns slowdowns_{roster, succession, log};
  StatusRequests statusRequests_{roster, slowdowns_};
  Standstills standstills_{roster, log};
  Relays relays_{roster, verdicts};
  Tracer tracer_{roster};
  Tally tally_{roster};
  Judge judge_{roster, verdicts, warnings, pacing_, digests_, tracer_};
};

} // namespace watchdog
