// The reducer does the arithmetic of a reduction, in two levels: first a host's ranks in rank
// order, and then the hosts in host order.
//
// Eager and planned tensors both pass through here, so a result never depends on the path that the
// tensor took. Each I/O thread owns one reducer.
#pragma once

#include "ps_core/endpoint/collector.h"
#include "ps_core/kernels/sum.h"
#include "ps_core/topology/topology.h"
#include "transports/pool.h"

namespace bps {

// A host's partial result is at most this many times as large as a rank's piece.
constexpr size_t kMaxWidening = 4;

// Each method reads the reduction, the type and the Route from `header`.
class Reducer {
 public:
  Reducer(const Topology& topology, Pool& pool);

  // Whether partial results travel in a wider type than the tensor's, so that they cannot overflow.
  static bool widens(const Header& header);

  // What the last level divides by.
  uint32_t divisor_of(const Header& header, const Pieces& pieces) const;

  // The two levels. The pieces must be sorted by sender. The result is written into `preferred` if
  // that has the right size, but it may also be a new buffer or one of the pieces. If only one host
  // takes part, on_host() returns the final result.
  Buffer on_host(const Header& header, const Pieces& ranks, Buffer preferred = {});
  Buffer across_hosts(const Header& header, const Pieces& hosts, Buffer preferred = {});

 private:
  // Checks the pieces, makes sure that `output` has the right size, and describes the kernel's job.
  Sum prepare(const Header& header, const Pieces& pieces, size_t input_width, size_t output_width,
              Buffer& output);
  // The last level, which also divides an average. `weights` has a factor for each piece, or is
  // null.
  Buffer finish(const Header& header, const Pieces& pieces, const float* weights, Buffer output);

  const Topology& topology_;
  Pool& pool_;
  void (*run_kernel_)(const Sum&);
  // These two are members only so that their memory is reused.
  std::vector<float> weights_;
  std::vector<const std::byte*> inputs_;
};

}  // namespace bps
