#include "ps_core/coding/zero_runs.h"

#include "ps_core/coding/vectors.h"
#include "transports/van.h"

namespace bps {
namespace {

constexpr size_t kLine = 64;
constexpr size_t kProbes = 16;
constexpr double kDensestPacked = 0.875;
constexpr size_t kSmallestPacked = 1024;
constexpr size_t kPrefetchDistance = 1024;

struct Prefix {
  uint32_t dense_bytes;
  uint32_t runs;
};

size_t lines_in(size_t bytes) { return (bytes + kLine - 1) / kLine; }
size_t end_of(Run run) { return size_t{run.first} + run.length; }
size_t bytes_of(Run run, size_t dense_bytes) {
  return std::min(end_of(run) * kLine, dense_bytes) - run.first * kLine;
}
Run run_between(size_t first, size_t end) {
  return {static_cast<uint16_t>(first), static_cast<uint16_t>(end - first)};
}

bool has_bits(const std::byte* line) {
  return any(load<Words>(line) | load<Words>(line + 16) | load<Words>(line + 32) |
             load<Words>(line + 48));
}

// A last line that is not whole is always kept.
Runs scan(const Buffer& dense) {
  Runs found{dense.size(), {}};
  const size_t whole = dense.size() / kLine;
  const auto is_kept = [&](size_t line) {
    __builtin_prefetch(dense.data() + line * kLine + kPrefetchDistance);
    return has_bits(dense.data() + line * kLine);
  };
  for (size_t line = 0; line < lines_in(dense.size());) {
    while (line < whole && !is_kept(line)) ++line;
    const size_t first = line;
    while (line < whole && is_kept(line)) ++line;
    if (line == whole) line = lines_in(dense.size());
    if (line != first) found.runs.push_back(run_between(first, line));
  }
  return found;
}

}  // namespace

Runs Runs::all(size_t dense_bytes) {
  return {dense_bytes, {run_between(0, lines_in(dense_bytes))}};
}

void Runs::add(const Runs& other) {
  if (other.dense_bytes != dense_bytes) throw Garbled();
  std::vector<Run> both(runs.size() + other.runs.size());
  std::merge(runs.begin(), runs.end(), other.runs.begin(), other.runs.end(), both.begin(),
             [](Run a, Run b) { return a.first < b.first; });
  runs.clear();
  for (const Run run : both) {
    if (runs.empty() || end_of(runs.back()) < run.first) {
      runs.push_back(run);
    } else {
      runs.back() = run_between(runs.back().first, std::max(end_of(runs.back()), end_of(run)));
    }
  }
}

size_t Runs::value_bytes() const {
  size_t total = 0;
  for (const Run run : runs) total += bytes_of(run, dense_bytes);
  return total;
}

bool Runs::is_worth_packing() const {
  const size_t packed = sizeof(Prefix) + runs.size() * sizeof(Run) + value_bytes();
  return static_cast<double>(packed) <= kDensestPacked * static_cast<double>(dense_bytes);
}

Buffer Runs::start(Pool& pool) const {
  Buffer packed = pool.take(sizeof(Prefix) + runs.size() * sizeof(Run) + value_bytes());
  store(packed.data(),
        Prefix{static_cast<uint32_t>(dense_bytes), static_cast<uint32_t>(runs.size())});
  for (size_t i = 0; i < runs.size(); ++i) {
    store(packed.data() + sizeof(Prefix) + i * sizeof(Run), runs[i]);
  }
  return packed;
}

Packed Packed::read(const Buffer& payload) {
  if (payload.size() < sizeof(Prefix)) throw Garbled();
  const auto prefix = load<Prefix>(payload.data());
  const size_t start = sizeof prefix + size_t{prefix.runs} * sizeof(Run);
  if (prefix.dense_bytes == 0 || prefix.dense_bytes > kMaxPayload || start > payload.size()) {
    throw Garbled();
  }
  Runs present{prefix.dense_bytes, {}};
  present.runs.reserve(prefix.runs);
  for (size_t at = sizeof prefix, earliest = 0; at < start; at += sizeof(Run)) {
    const auto run = load<Run>(payload.data() + at);
    if (run.first < earliest || run.length == 0 || end_of(run) > lines_in(prefix.dense_bytes)) {
      throw Garbled();
    }
    earliest = end_of(run) + 1;
    present.runs.push_back(run);
  }
  if (present.value_bytes() != payload.size() - start) throw Garbled();
  return {std::move(present), payload.slice(start, payload.size() - start)};
}

void Packed::widen(const Runs& wider, std::byte* target, bool target_is_zero) const {
  const std::byte* source = values.data();
  auto own = present.runs.begin();
  for (const Run outer : wider.runs) {
    size_t filled = 0;
    const auto clear_until = [&](size_t end) {
      if (!target_is_zero) std::memset(target + filled, 0, end - filled);
    };
    for (; own != present.runs.end() && own->first < end_of(outer); ++own) {
      const size_t offset = (size_t{own->first} - outer.first) * kLine;
      const size_t size = bytes_of(*own, present.dense_bytes);
      clear_until(offset);
      std::memcpy(target + offset, source, size);
      source += size;
      filled = offset + size;
    }
    clear_until(bytes_of(outer, wider.dense_bytes));
    target += bytes_of(outer, wider.dense_bytes);
  }
}

// The golden ratio keeps the probes from falling into step with a table's rows.
double density_of(const Buffer& dense) {
  if (dense.size() < kSmallestPacked) return 1;
  size_t kept = 0;
  for (uint32_t probe = 1; probe <= kProbes; ++probe) {
    const uint32_t fraction = probe * 0x9e3779b9;
    kept += has_bits(dense.data() + (fraction * (dense.size() / kLine) >> 32) * kLine) ? 1U : 0U;
  }
  return static_cast<double>(kept) / kProbes;
}

Buffer pack(const Buffer& dense, Pool& pool) {
  if (density_of(dense) >= kDensestPacked) return {};
  const Runs found = scan(dense);
  if (!found.is_worth_packing()) return {};
  Buffer packed = found.start(pool);
  std::byte* end = packed.data() + packed.size() - found.value_bytes();
  for (const Run run : found.runs) {
    end = std::copy_n(dense.data() + run.first * kLine, bytes_of(run, dense.size()), end);
  }
  return packed;
}

}  // namespace bps
