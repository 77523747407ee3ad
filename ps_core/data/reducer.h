// The arithmetic of the two levels: a host's ranks in rank order, then the hosts in order.
// Small and large tensors both come through here, so a result never depends on the path it took.
#pragma once

#include "ps_core/data/signature.h"
#include "ps_core/data/topology.h"
#include "ps_core/kernels/sum.h"
#include "transports/pool.h"

namespace bps {

// A host's partial result is at most this many times as large as a rank's piece.
constexpr size_t kMaxWidening = 4;

class Reducer {
 public:
  Reducer(const Topology& topology, Pool& pool);

  bool widens(Kind kind, DType dtype) const;

  // Both write into `preferred` if it has the right size. They may also return one of the pieces.
  // In a job on one host, the first level gives the final result.
  Buffer on_host(Kind kind, DType dtype, const std::vector<Buffer>& ranks, Buffer preferred = {});
  Buffer across_hosts(Kind kind, DType dtype, const std::vector<Buffer>& hosts,
                      Buffer preferred = {});

 private:
  Sum prepare(DType dtype, const std::vector<Buffer>& pieces, size_t input_width,
              size_t output_width, Buffer& output);
  Buffer finish(Kind kind, DType dtype, const std::vector<Buffer>& pieces, const float* weights,
                Buffer output);

  const Topology& topology_;
  Pool& pool_;
  void (*sum_)(const Sum&);
  std::vector<float> ranks_on_host_;
  std::vector<float> half_sum_scales_;
  std::vector<const std::byte*> inputs_;
};

}  // namespace bps
