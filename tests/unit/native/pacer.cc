// The pacer's window, against a model of a link. No real time passes.
#include "ps_core/schedule/pacer.h"

#include <gtest/gtest.h>

#include <algorithm>

#include "ps_core/tables/window_meter.h"
#include "tests/support/native/rosters.h"

namespace bps::test {
namespace {

TEST(Pacer, WindowFollowsTheLinkUpAndDown) {
  const Topology topology = topology_of("ab", "");
  for (const double round_trip : {0.0001, 0.01, 0.2}) {
    Pacer pacer(topology, 1);
    for (const double link : {12.5e6, 400e6, 30e6}) {
      for (int i = 0; i < 100000; ++i) {
        const auto window = static_cast<double>(pacer.window(round_trip));
        const double rate = std::min(link, window / round_trip);
        const uint32_t bytes = pacer.chunk_bytes(0.5);
        pacer.record({bytes, 0, window / rate, bytes / rate, true}, round_trip);
      }
      EXPECT_NEAR(static_cast<double>(pacer.window(round_trip)) / link, 0.008 + 2 * round_trip,
                  1e-3);
    }
  }
}

TEST(Pacer, BusyHostsWithALongRoundTripNeverGetALargeWindow) {
  const Topology topology = topology_of("ab", "");
  constexpr double kRoundTrip = 0.7;
  constexpr double kRate = 5e6;
  Pacer pacer(topology, 1);
  for (int i = 0; i < 3000; ++i) {
    const auto window = static_cast<double>(pacer.window(kRoundTrip));
    ASSERT_LT(window, 10e6) << i;
    const uint32_t bytes = pacer.chunk_bytes(0.5);
    pacer.record({bytes, 0, window / kRate, bytes / kRate, true}, kRoundTrip);
  }
}

TEST(Pacer, OnlyALargeSumOnAFastLinkGetsLargerChunks) {
  const Topology topology = topology_of("abcd", "");
  const Pacer fast(topology, 1);  // It starts from 1 Gbit/s, so a quarter of Q is 250,000 bytes.
  EXPECT_EQ(fast.chunk_bytes(0.25), 62500U);
  EXPECT_EQ(fast.chunk_bytes(0.25, 16 << 20), 62500U);
  EXPECT_EQ(fast.chunk_bytes(0.25, 24 << 20), 128U << 10);
  EXPECT_EQ(fast.chunk_bytes(0.25, 1 << 30), 192U << 10);
  const Pacer slow(topology, 4);
  EXPECT_EQ(slow.chunk_bytes(0.25, 1 << 30), slow.chunk_bytes(0.25));
}

TEST(Pacer, SmallChunksGrowWhileTheQueueHoldsThreeRounds) {
  const Topology topology = topology_of("ab", "");
  const Pacer pacer(topology, 1);  // Q is a million bytes.
  EXPECT_EQ(pacer.chunk_bytes(1.0 / 8), 31250U);
  EXPECT_EQ(pacer.chunk_bytes(1.0 / 16), 16U << 10);
  EXPECT_EQ(pacer.chunk_bytes(1.0 / 32), 10416U);
}

// Lets a pacer measure a link on which a chunk takes `latency` if it meets no queue.
void saturate(Pacer& pacer, double link, double latency, double largest_share) {
  for (int i = 0; i < 30000; ++i) {
    const auto window = static_cast<double>(pacer.window(0));
    const double rate = std::min(link, window / latency);
    const uint32_t bytes = pacer.chunk_bytes(largest_share);
    pacer.record({bytes, 1, i % 100 == 0 ? latency : window / rate, bytes / rate, true}, 0);
  }
}

TEST(Pacer, TheWindowOfAFastLinkFollowsItsChunksLatency) {
  const Topology topology = topology_of("ab", "");
  for (const double latency : {0.0005, 0.002}) {
    Pacer pacer(topology, 1);
    saturate(pacer, 50e9, latency, 0.5);
    EXPECT_NEAR(static_cast<double>(pacer.window(0)) / 50e9, 2 * latency, 1e-5);
  }
}

TEST(Pacer, AFastLinkKeepsLargeChunksAmongManySites) {
  const Topology topology = topology_of("ab", "");
  Pacer fast(topology, 8), slow(topology, 1);
  saturate(fast, 50e9 / 8, 0.0001, 1.0 / 64);
  saturate(slow, 125e6, 0.0001, 1.0 / 128);
  EXPECT_NEAR(fast.chunk_bytes(1.0 / 32), 125'000, 100);
  EXPECT_EQ(fast.chunk_bytes(1.0 / 64), 96U << 10);
  EXPECT_EQ(fast.chunk_bytes(1.0 / 1024), 32U << 10);
  EXPECT_EQ(slow.chunk_bytes(1.0 / 128), 8U << 10);
}

TEST(WindowMeter, FindsTwiceTheRateTimesTheRoundTrip) {
  constexpr double kLink = 50e9, kRoundTrip = 150e-6, kBytes = 256 << 10;
  WindowMeter meter;
  double time = 1;
  for (int i = 0; i < 5000; ++i) {
    const double window = std::max<double>(static_cast<double>(meter.needed()), 1 << 20);
    const double rate = std::min(kLink, window / kRoundTrip);
    time += kBytes / rate;
    meter.record(static_cast<size_t>(kBytes), time - window / rate, time);
  }
  EXPECT_NEAR(static_cast<double>(meter.needed()) / (kLink * kRoundTrip), 2, 0.01);
}

TEST(Pacer, AnIdleCallerIsNotASlowLink) {
  const Topology topology = topology_of("ab", "");
  Pacer pacer(topology, 1);
  const size_t before = pacer.window(0);
  for (int i = 0; i < 1000; ++i) pacer.record({1000, 0, 0.001, 0.001, false}, 0);
  EXPECT_EQ(pacer.window(0), before);
}

}  // namespace
}  // namespace bps::test
