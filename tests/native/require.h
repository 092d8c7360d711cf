#pragma once

#include <cstdio>
#include <cstdlib>

#define REQUIRE(condition)                                                \
  do {                                                                    \
    if (!(condition)) {                                                   \
      std::fprintf(stderr, "line %d: %s failed\n", __LINE__, #condition); \
      std::abort();                                                       \
    }                                                                     \
  } while (false)

// Sends random views through layouts and parcels, and compares what arrives.
void parcels_round_trip();
// Uses from several threads at once all that the GIL would otherwise guard.
void threads_need_no_outer_lock();
