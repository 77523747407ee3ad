#include "ps_core/data/reducer.h"

#include <algorithm>

#include "ps_core/failure.h"
#include "ps_core/kernels/integer_average.h"
#include "transports/van.h"

// A host's partial result crosses the link in the tensor's own type, where a plain sum of 16-bit
// numbers could overflow although the final result fits. So the host divides its sum, and the
// server multiplies it again in fp32: by the host's ranks for an average, and by a power of two,
// which changes no digit, for an fp16 sum. Partial sums for an integer average travel wider.

namespace bps {
namespace {

uint32_t power_of_two_from(size_t count) {
  uint32_t power = 1;
  while (power < count) power *= 2;
  return power;
}

bool is_short_average(Kind kind, DType dtype) {
  return kind == Kind::kAverage && size_of(dtype) == 2;
}

bool is_half_sum(Kind kind, DType dtype) { return kind == Kind::kSum && dtype == DType::kFloat16; }

Buffer the_roots(const std::vector<Buffer>& pieces) {
  const auto found = std::find_if(pieces.begin(), pieces.end(),
                                  [](const Buffer& piece) { return !piece.empty(); });
  return found != pieces.end() ? *found : Buffer();
}

}  // namespace

Reducer::Reducer(const Topology& topology, Pool& pool)
    : topology_(topology), pool_(pool), sum_(sum_kernels().front().run) {
  for (uint32_t host = 0; host < topology.hosts(); ++host) {
    const uint32_t ranks = topology.sites()[host].size();
    ranks_on_host_.push_back(static_cast<float>(ranks));
    half_sum_scales_.push_back(static_cast<float>(power_of_two_from(ranks)));
  }
}

bool Reducer::widens(Kind kind, DType dtype) const {
  return kind == Kind::kAverage && is_integer(dtype) && topology_.hosts() > 1 &&
         topology_.has_shared_hosts();
}

Sum Reducer::prepare(DType dtype, const std::vector<Buffer>& pieces, size_t input_width,
                     size_t output_width, Buffer& output) {
  const size_t elements = pieces[0].size() / input_width;
  inputs_.clear();
  for (const Buffer& piece : pieces) {
    if (piece.size() != elements * input_width) throw Garbled();
    inputs_.push_back(piece.data());
  }
  if (elements * output_width > kMaxPayload) throw Garbled();
  if (output.size() != elements * output_width) output = pool_.take(elements * output_width);
  return {dtype, inputs_.data(), inputs_.size(), output.data(), elements};
}

Buffer Reducer::on_host(Kind kind, DType dtype, const std::vector<Buffer>& ranks,
                        Buffer preferred) {
  if (kind == Kind::kBroadcast) return the_roots(ranks);
  if (topology_.hosts() == 1) return finish(kind, dtype, ranks, nullptr, std::move(preferred));
  if (widens(kind, dtype)) {
    sum_widening(prepare(dtype, ranks, size_of(dtype), wide_size_of(dtype), preferred));
    return preferred;
  }
  if (ranks.size() == 1) return ranks[0];
  Sum sum = prepare(dtype, ranks, size_of(dtype), size_of(dtype), preferred);
  if (is_short_average(kind, dtype)) sum.divisor = static_cast<uint32_t>(ranks.size());
  if (is_half_sum(kind, dtype)) sum.divisor = power_of_two_from(ranks.size());
  sum_(sum);
  return preferred;
}

Buffer Reducer::across_hosts(Kind kind, DType dtype, const std::vector<Buffer>& hosts,
                             Buffer preferred) {
  if (kind == Kind::kBroadcast) return the_roots(hosts);
  const float* weights = nullptr;
  if (topology_.has_shared_hosts()) {
    if (is_short_average(kind, dtype)) weights = ranks_on_host_.data();
    if (is_half_sum(kind, dtype)) weights = half_sum_scales_.data();
  }
  return finish(kind, dtype, hosts, weights, std::move(preferred));
}

Buffer Reducer::finish(Kind kind, DType dtype, const std::vector<Buffer>& pieces,
                       const float* weights, Buffer output) {
  const bool wide = widens(kind, dtype);
  Sum sum =
      prepare(dtype, pieces, wide ? wide_size_of(dtype) : size_of(dtype), size_of(dtype), output);
  sum.weights = weights;
  if (kind == Kind::kAverage) sum.divisor = topology_.ranks();
  if (kind == Kind::kAverage && is_integer(dtype)) {
    average_integers(sum, wide);
  } else {
    sum_(sum);
  }
  return output;
}

}  // namespace bps
