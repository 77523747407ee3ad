// One partition of a compressed sum. Each host sends Q(its ranks' sum), and the server returns
// Q(the sum of those). Error feedback is on both sides, and momentum on the hosts.
//
// An empty payload stands for values that are not all finite. They leave the error and the momentum
// as they were.
#pragma once

#include <random>

#include "ps_core/coding/quantizer.h"
#include "ps_core/coding/slots.h"

namespace bps {

class Compressor {
 public:
  Compressor(Slots& slots, Pool& pool) : slots_(slots), pool_(pool) {}

  Recipe for_server(Recipe recipe);  // Before on_host.
  Buffer on_host(const Recipe& recipe, const std::vector<Buffer>& ranks);
  Buffer across_hosts(const Recipe& recipe, const std::vector<Buffer>& hosts);
  // Writes the result's values times `factor`, in the recipe's type.
  void decode(const Recipe& recipe, const Buffer& result, float factor, std::byte* output);

 private:
  float* state(const Recipe& recipe, Slot::Field field, bool on_host);
  const float* sum_of_ranks(const Recipe& recipe, const std::vector<Buffer>& ranks);
  std::byte* progress_of(const Recipe& recipe, bool on_host);
  void follow_scale(const Recipe& recipe, bool on_host);
  Buffer spoilt(Recipe recipe, bool on_host);
  Random unseeded(const Recipe& recipe);
  Buffer compress(const Recipe& recipe, const float* values, bool on_host);

  Slots& slots_;
  Pool& pool_;
  std::mt19937_64 chance_{std::random_device()()};
  std::vector<float> total_;
  std::vector<float> converted_;
};

}  // namespace bps
