#include "ps_core/data/reducer.h"

#include "ps_core/kernels/integers.h"

// A host's partial result crosses the link in the tensor's own type, where a plain sum of 16-bit
// numbers could overflow although the final result fits. So the host divides its sum, and the
// server multiplies it again in fp32: by the host's ranks for an average, and by a power of two,
// which changes no digit, for an fp16 sum. Partial sums for an integer average travel wider.

namespace bps {
namespace {

// What a host with so many ranks divides its sum by.
uint32_t shrinkage(const Header& header, uint32_t ranks) {
  if (header.op == Op::kAverage && size_of(header.dtype) == 2) return ranks;
  uint32_t power = 1;
  while (header.op == Op::kSum && header.dtype == DType::kFloat16 && power < ranks) power *= 2;
  return power;
}

Fold fold_of(Op op) {
  if (op == Op::kMin) return Fold::kMin;
  if (op == Op::kMax) return Fold::kMax;
  return op == Op::kProduct ? Fold::kMultiply : Fold::kAdd;
}

Buffer the_sources(const Pieces& pieces) {
  const auto found = std::find_if(pieces.begin(), pieces.end(),
                                  [](const Piece& piece) { return !piece.payload.empty(); });
  return found != pieces.end() ? found->payload : Buffer();
}

}  // namespace

Reducer::Reducer(const Topology& topology, Pool& pool)
    : topology_(topology), pool_(pool), sum_(sum_kernels().front().run) {}

bool Reducer::widens(const Header& header) {
  const Route route = Route::of(header);
  return header.op == Op::kAverage && is_integer(header.dtype) && route.hosts > 1 &&
         route.shared_hosts;
}

Sum Reducer::prepare(const Header& header, const Pieces& pieces, size_t input_width,
                     size_t output_width, Buffer& output) {
  const size_t elements = pieces[0].payload.size() / input_width;
  inputs_.clear();
  for (const Piece& piece : pieces) {
    if (piece.payload.size() != elements * input_width || piece.ranks == 0) throw Garbled();
    inputs_.push_back(piece.payload.data());
  }
  if (elements * output_width > kMaxPayload) throw Garbled();
  if (output.size() != elements * output_width) output = pool_.take(elements * output_width);
  Sum sum{header.dtype, inputs_.data(), inputs_.size(), output.data(), elements};
  sum.fold = fold_of(header.op);
  return sum;
}

Buffer Reducer::on_host(const Header& header, const Pieces& ranks, Buffer preferred) {
  if (header.op == Op::kCopy) return the_sources(ranks);
  if (Route::of(header).hosts == 1) return finish(header, ranks, nullptr, std::move(preferred));
  const size_t width = size_of(header.dtype);
  if (widens(header)) {
    sum_widening(prepare(header, ranks, width, wide_size_of(header.dtype), preferred));
    return preferred;
  }
  if (ranks.size() == 1) return ranks[0].payload;
  Sum sum = prepare(header, ranks, width, width, preferred);
  sum.divisor = shrinkage(header, static_cast<uint32_t>(ranks.size()));
  sum_(sum);
  return preferred;
}

Buffer Reducer::across_hosts(const Header& header, const Pieces& hosts, Buffer preferred) {
  if (header.op == Op::kCopy) return the_sources(hosts);
  const bool weighted = Route::of(header).shared_hosts && shrinkage(header, 2) != 1;
  weights_.clear();
  for (size_t i = 0; weighted && i < hosts.size(); ++i) {
    weights_.push_back(static_cast<float>(shrinkage(header, hosts[i].ranks)));
  }
  return finish(header, hosts, weighted ? weights_.data() : nullptr, std::move(preferred));
}

Buffer Reducer::finish(const Header& header, const Pieces& pieces, const float* weights,
                       Buffer output) {
  const bool wide = widens(header);
  const size_t width = size_of(header.dtype);
  Sum sum = prepare(header, pieces, wide ? wide_size_of(header.dtype) : width, width, output);
  sum.weights = weights;
  if (header.op == Op::kAverage) {
    uint32_t present = 0;
    for (const Piece& piece : pieces) present += piece.ranks;
    sum.divisor = Route::of(header).whole_job ? topology_.ranks() : present;
  }
  if (header.op == Op::kAverage && is_integer(header.dtype)) {
    average_integers(sum, wide);
  } else {
    sum_(sum);
  }
  return output;
}

}  // namespace bps
