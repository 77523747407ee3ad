#include "ps_core/endpoint/reducer.h"

#include "ps_core/kernels/integers.h"

namespace bps {
namespace {

// What a host with `ranks` ranks divides its partial result by.
//
// A partial result crosses the link in the tensor's own type. In 16 bits it could overflow,
// although the final result fits. So the host divides its sum, and the summing site multiplies it
// back in fp32. For an average the factor is the number of ranks. For an fp16 sum it is the next
// power of two, which changes no digit. An integer average travels in a wider type instead: see
// widens().
uint32_t partial_divisor(const Header& header, uint32_t ranks) {
  if (header.op == Op::kAverage && is_16_bit_float(header.dtype)) return ranks;
  uint32_t power = 1;
  while (header.op == Op::kSum && header.dtype == DType::kFloat16 && power < ranks) power *= 2;
  return power;
}

Fold fold_of(Op op) {
  switch (op) {
    case Op::kMin:
      return Fold::kMin;
    case Op::kMax:
      return Fold::kMax;
    case Op::kProduct:
      return Fold::kMultiply;
    case Op::kAnd:
      return Fold::kAnd;
    case Op::kOr:
      return Fold::kOr;
    case Op::kXor:
      return Fold::kXor;
    default:
      return Fold::kAdd;
  }
}

// In a copy, only the source has a payload.
Buffer payload_of_source(const Pieces& pieces) {
  const auto found = std::find_if(pieces.begin(), pieces.end(),
                                  [](const Piece& piece) { return !piece.payload.empty(); });
  return found != pieces.end() ? found->payload : Buffer();
}

}  // namespace

Reducer::Reducer(const Topology& topology, Pool& pool)
    : topology_(topology), pool_(pool), run_kernel_(sum_kernels().front().run) {}

bool Reducer::widens(const Header& header) {
  const Route route = Route::of(header);
  return header.op == Op::kAverage && is_integer(header.dtype) && route.hosts > 1 &&
         route.shared_hosts;
}

uint32_t Reducer::divisor_of(const Header& header, const Pieces& pieces) const {
  if (header.op != Op::kAverage) return 1;
  uint32_t present_ranks = 0;
  for (const Piece& piece : pieces) present_ranks += piece.ranks;
  return Route::of(header).whole_job ? topology_.ranks() : present_ranks;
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
  if (is_bitwise(header.op)) {
    sum.dtype = DType::kUInt8;
    sum.elements = output.size();
  }
  return sum;
}

Buffer Reducer::on_host(const Header& header, const Pieces& ranks, Buffer preferred) {
  if (header.op == Op::kCopy) return payload_of_source(ranks);
  if (Route::of(header).hosts == 1) return finish(header, ranks, nullptr, std::move(preferred));
  const size_t width = size_of(header.dtype);
  if (widens(header)) {
    sum_widening(prepare(header, ranks, width, wide_size_of(header.dtype), preferred));
    return preferred;
  }
  if (ranks.size() == 1) return ranks[0].payload;
  Sum sum = prepare(header, ranks, width, width, preferred);
  sum.divisor = partial_divisor(header, static_cast<uint32_t>(ranks.size()));
  run_kernel_(sum);
  return preferred;
}

Buffer Reducer::across_hosts(const Header& header, const Pieces& hosts, Buffer preferred) {
  if (header.op == Op::kCopy) return payload_of_source(hosts);
  const bool weighted = Route::of(header).shared_hosts && partial_divisor(header, 2) != 1;
  weights_.clear();
  for (size_t i = 0; weighted && i < hosts.size(); ++i) {
    weights_.push_back(static_cast<float>(partial_divisor(header, hosts[i].ranks)));
  }
  return finish(header, hosts, weighted ? weights_.data() : nullptr, std::move(preferred));
}

Buffer Reducer::finish(const Header& header, const Pieces& pieces, const float* weights,
                       Buffer output) {
  const bool wide = widens(header);
  const size_t width = size_of(header.dtype);
  Sum sum = prepare(header, pieces, wide ? wide_size_of(header.dtype) : width, width, output);
  sum.weights = weights;
  sum.divisor = divisor_of(header, pieces);
  if (header.op == Op::kAverage && is_integer(header.dtype)) {
    average_integers(sum, wide);
  } else {
    run_kernel_(sum);
  }
  return output;
}

}  // namespace bps
