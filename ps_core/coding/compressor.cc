#include "ps_core/coding/compressor.h"

#include <cmath>
#include <limits>

#include "ps_core/coding/mixing.h"
#include "ps_core/coding/vectors.h"
#include "ps_core/kernels/sum.h"
#include "transports/van.h"

namespace bps {
namespace {

// The slot kProgress. Checkpoints hold it as it is.
struct Progress {
  Random random;
  double learning_rate = 0;
  double loss_scale = 0;
};

std::byte* bytes_of(float* values) { return reinterpret_cast<std::byte*>(values); }

bool is_floats(const Recipe& recipe, const std::byte* data) {
  return recipe.dtype == DType::kFloat32 && reinterpret_cast<uintptr_t>(data) % sizeof(float) == 0;
}

// `output` may be either input.
void multiply_add(const float* scaled, float factor, const float* added, float* output,
                  size_t count) {
  for_vectors(count, [&](size_t i, size_t lanes) {
    const Floats sum = load_some(scaled + i, lanes) * factor + load_some(added + i, lanes);
    std::memcpy(output + i, &sum, lanes * sizeof(float));
  });
}

}  // namespace

float* Compressor::state(const Recipe& recipe, Slot::Field field, bool on_host) {
  const Slot slot{recipe.slot.tensor, recipe.slot.partition, field, on_host};
  return reinterpret_cast<float*>(slots_.open(slot, recipe.elements * sizeof(float)));
}

const float* Compressor::sum_of_ranks(const Recipe& recipe, const std::vector<Buffer>& ranks) {
  const size_t count = recipe.elements;
  total_.resize(std::max(total_.size(), count));
  const float* values = nullptr;
  for (const Buffer& rank : ranks) {
    const auto* own = reinterpret_cast<const float*>(rank.data());
    if (!is_floats(recipe, rank.data())) {
      std::vector<float>& room = values == nullptr ? total_ : converted_;
      room.resize(std::max(room.size(), count));
      convert(recipe.dtype, rank.data(), DType::kFloat32, bytes_of(room.data()), count);
      own = room.data();
    }
    if (values != nullptr) multiply_add(values, 1, own, total_.data(), count);
    values = values == nullptr ? own : total_.data();
  }
  return values;
}

// The state is in the units of the gradients, which change with the loss scale.
void Compressor::follow_scale(const Recipe& recipe, bool on_host) {
  const bool has_momentum = on_host && recipe.coding.momentum != 0;
  if (!std::isnormal(recipe.loss_scale) || !(recipe.coding.feedback || has_momentum)) return;
  std::byte* kept = progress_of(recipe, on_host);
  auto progress = load<Progress>(kept);
  const double before = std::exchange(progress.loss_scale, recipe.loss_scale);
  store(kept, progress);
  if (before == 0 || before == recipe.loss_scale) return;
  for (const Slot::Field field : {Slot::kError, Slot::kMomentum}) {
    if (field == Slot::kError ? !recipe.coding.feedback : !has_momentum) continue;
    std::byte* values = bytes_of(state(recipe, field, on_host));
    scale(DType::kFloat32, values, values, recipe.elements * sizeof(float),
          recipe.loss_scale / before);
  }
}

std::byte* Compressor::progress_of(const Recipe& recipe, bool on_host) {
  const Slot slot{recipe.slot.tensor, recipe.slot.partition, Slot::kProgress, on_host};
  return slots_.open(slot, sizeof(Progress));
}

Recipe Compressor::for_server(Recipe recipe) {
  if (recipe.service == Service::kCompress && recipe.coding.seed != 0) {
    recipe.stream = load<Progress>(progress_of(recipe, true)).random;
  }
  return recipe;
}

Buffer Compressor::on_host(const Recipe& recipe, const std::vector<Buffer>& ranks) {
  const size_t count = recipe.elements;
  for (const Buffer& rank : ranks) {
    if (rank.size() != recipe.bytes()) throw Garbled();
  }
  follow_scale(recipe, true);
  const float* values = sum_of_ranks(recipe, ranks);
  if (!all_finite(values, count)) return spoilt(recipe, true);
  if (const auto share = static_cast<float>(recipe.coding.momentum); share != 0) {
    float* momentum = state(recipe, Slot::kMomentum, true);
    multiply_add(momentum, share, values, momentum, count);
    multiply_add(momentum, share, values, total_.data(), count);
    values = total_.data();
    if (!all_finite(values, count)) {
      std::fill_n(momentum, count, 0.0F);
      return spoilt(recipe, true);
    }
  }
  return compress(recipe, values, true);
}

Buffer Compressor::across_hosts(const Recipe& recipe, const std::vector<Buffer>& hosts) {
  follow_scale(recipe, false);
  total_.resize(std::max<size_t>(total_.size(), recipe.elements));
  std::fill_n(total_.data(), recipe.elements, 0.0F);
  const auto quantizer = make_quantizer(recipe.coding, recipe.elements);
  for (const Buffer& host : hosts) {
    if (host.empty()) return spoilt(recipe, false);
    quantizer->add_decoded(host, 1, total_.data());
  }
  if (!all_finite(total_.data(), recipe.elements)) return spoilt(recipe, false);
  return compress(recipe, total_.data(), false);
}

// The random stream moves on all the same, or this side would draw other elements ever after.
Buffer Compressor::spoilt(Recipe recipe, bool on_host) {
  if (recipe.coding.seed == 0) return {};
  recipe.coding.feedback = false;
  std::fill_n(total_.data(), recipe.elements, 0.0F);
  compress(recipe, total_.data(), on_host);
  return {};
}

// randomk keeps only what both sides draw, so they draw alike. Dithering's errors should cancel.
Random Compressor::unseeded(const Recipe& recipe) {
  const uint64_t common = mixed(mixed(recipe.slot.tensor, recipe.slot.partition), recipe.occasion);
  const uint64_t seed = recipe.coding.method == Method::kDithering ? chance_() : common;
  return {mixed(seed, 1), mixed(seed, 2) | 1};
}

Buffer Compressor::compress(const Recipe& recipe, const float* values, bool on_host) {
  const Coding& coding = recipe.coding;
  const size_t count = recipe.elements;
  const auto quantizer = make_quantizer(coding, count);
  Random random = unseeded(recipe);
  if (!coding.feedback && coding.seed == 0) return quantizer->encode(values, random, pool_);

  std::byte* kept = progress_of(recipe, on_host);
  auto progress = load<Progress>(kept);
  if (progress.random.is_unseeded()) progress.random = recipe.stream;
  if (progress.random.is_unseeded()) progress.random = {coding.seed, coding.seed};
  float* error = coding.feedback ? state(recipe, Slot::kError, on_host) : nullptr;
  bool is_finite = true;
  if (error != nullptr) {
    const bool knows_rates = progress.learning_rate != 0 && recipe.learning_rate != 0;
    const double ratio = knows_rates ? progress.learning_rate / recipe.learning_rate : 1;
    multiply_add(error, static_cast<float>(ratio), values, error, count);
    values = error;
    is_finite = all_finite(error, count);
    if (!is_finite) std::fill_n(error, count, 0.0F);
    progress.learning_rate = recipe.learning_rate;
  }
  Buffer payload = quantizer->encode(values, coding.seed != 0 ? progress.random : random, pool_);
  if (error != nullptr && is_finite) quantizer->add_decoded(payload, -1, error);
  store(kept, progress);
  return is_finite ? payload : Buffer();
}

void Compressor::decode(const Recipe& recipe, const Buffer& result, float factor,
                        std::byte* output) {
  const bool is_direct = is_floats(recipe, output);
  if (!is_direct) total_.resize(std::max<size_t>(total_.size(), recipe.elements));
  float* values = is_direct ? reinterpret_cast<float*>(output) : total_.data();
  if (result.empty()) {
    std::fill_n(values, recipe.elements, std::numeric_limits<float>::quiet_NaN());
  } else {
    std::memset(values, 0, recipe.elements * sizeof(float));
    make_quantizer(recipe.coding, recipe.elements)->add_decoded(result, factor, values);
  }
  if (!is_direct) convert(DType::kFloat32, bytes_of(values), recipe.dtype, output, recipe.elements);
}

}  // namespace bps
