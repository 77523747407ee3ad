// The arithmetic of the two levels: a host's ranks in rank order, then the hosts in order.
// Small and large tensors both come through here, so a result never depends on the path it took.
#pragma once

#include "ps_core/data/collector.h"
#include "ps_core/data/topology.h"
#include "ps_core/kernels/sum.h"
#include "transports/pool.h"

namespace bps {

// A host's partial result is at most this many times as large as a rank's piece.
constexpr size_t kMaxWidening = 4;

// The header gives the operation, the type and the Route.
class Reducer {
 public:
  Reducer(const Topology& topology, Pool& pool);

  static bool widens(const Header& header);

  // Both write into `preferred` if it has the right size. They may also return one of the pieces.
  // Among ranks of one host, the first level gives the final result.
  Buffer on_host(const Header& header, const Pieces& ranks, Buffer preferred = {});
  Buffer across_hosts(const Header& header, const Pieces& hosts, Buffer preferred = {});

 private:
  Sum prepare(const Header& header, const Pieces& pieces, size_t input_width, size_t output_width,
              Buffer& output);
  Buffer finish(const Header& header, const Pieces& pieces, const float* weights, Buffer output);

  const Topology& topology_;
  Pool& pool_;
  void (*sum_)(const Sum&);
  std::vector<float> weights_;
  std::vector<const std::byte*> inputs_;
};

}  // namespace bps
