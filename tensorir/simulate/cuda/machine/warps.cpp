// Shuffles and votes.

#include "machine.h"

namespace tensorir_emulator {
namespace {

struct Exchange {
  Register value;
  int source;
  Register result;
};

Exchange& exchange_of(const Thread& thread) { return *static_cast<Exchange*>(thread.operands); }

void exchange_values(Thread* lanes, unsigned mask) {
  for (int lane : Lanes{mask}) {
    Exchange& own = exchange_of(lanes[lane]);
    // A value from a lane that takes no part is undefined, which is harmless if it goes unused.
    own.result = mask >> own.source & 1 ? exchange_of(lanes[own.source]).value : ~Register(0);
  }
}

void count_votes(Thread* lanes, unsigned mask) {
  Register votes = 0;
  for (int lane : Lanes{mask}) votes |= exchange_of(lanes[lane]).value << lane;
  for (int lane : Lanes{mask}) exchange_of(lanes[lane]).result = votes;
}

constexpr Collective kSyncWarp = {"__syncwarp", false, true, [](Thread*, unsigned) {}};
constexpr Collective kActiveMask = {"__activemask", false, false, count_votes};
constexpr Collective kBallot = {"a vote", false, false, count_votes};
constexpr Collective kShuffles[] = {
    {"__shfl_sync", false, false, exchange_values},
    {"__shfl_up_sync", false, false, exchange_values},
    {"__shfl_down_sync", false, false, exchange_values},
    {"__shfl_xor_sync", false, false, exchange_values},
};

[[noreturn]] void fail_call(const Collective& collective, uintptr_t caller, const std::string& with,
                            const char* hint) {
  fail("a bad warp-wide instruction",
       named(*running) + " reaches " + collective.name + " on " + line(place_of(caller).site) +
           " with " + with + ".",
       hint);
}

Register exchange(const Collective& collective, unsigned mask, Exchange own, uintptr_t caller) {
  if (!(mask >> running->lane() & 1))
    fail_call(collective, caller, text("the mask 0x%08x", mask), "A lane must be in its own mask.");
  meet(collective, mask, &own, caller);
  return own.result;
}

// Lanes form groups of `width`. One whose source is out of reach gets its own value.
int source_lane(Shuffle mode, int lane, int operand, int width) {
  int first = lane & -width, last = first + width - 1;
  operand &= kLanes - 1;
  if (mode == Shuffle::index) return first + operand % width;
  if (mode == Shuffle::up) return lane - operand >= first ? lane - operand : lane;
  int source = mode == Shuffle::down ? lane + operand : lane ^ operand;
  return source <= last ? source : lane;
}

}  // namespace

void sync_warp(unsigned mask) { exchange(kSyncWarp, mask, {}, CALLER); }

unsigned active_mask() {
  Exchange own = {1, 0, 0};
  meet(kActiveMask, 0, &own, CALLER);
  return own.result;
}

unsigned ballot(unsigned mask, bool predicate) {
  return exchange(kBallot, mask, {predicate, 0, 0}, CALLER);
}

Register shuffle(Shuffle mode, unsigned mask, Register value, int operand, int width) {
  const Collective& collective = kShuffles[int(mode)];
  if (width < 1 || width > kLanes || width & (width - 1))
    fail_call(collective, CALLER, text("the width %d", width), "Use a power of 2, up to 32.");
  int source = source_lane(mode, running->lane(), operand, width);
  return exchange(collective, mask, {value, source, 0}, CALLER);
}

}  // namespace tensorir_emulator
