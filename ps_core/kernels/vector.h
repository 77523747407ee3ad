// The compiler's vector types, for the kernels' loops.
//
// Each kernel includes this file and a loop under its own instruction set. So nothing in them may
// have external linkage or come from another header: the linker could then pick, say, the AVX-512
// copy for all.
#pragma once

namespace bps {
namespace {  // NOLINT(misc-anonymous-namespace-in-header)

template <typename T, size_t kBytes>
struct VectorOf {
  // NOLINTNEXTLINE(modernize-use-using): GCC drops the attribute from a dependent alias.
  typedef T Type __attribute__((vector_size(kBytes)));
};
template <typename T, size_t kBytes>
using Vector = typename VectorOf<T, kBytes>::Type;

template <typename To, typename From>
To bits_as(From from) {
  To to;
  __builtin_memcpy(&to, &from, sizeof to);
  return to;
}

}  // namespace
}  // namespace bps
