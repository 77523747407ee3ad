#include "ps_core/packing/zero_runs.h"

#include "ps_core/coding/mixing.h"
#include "ps_core/coding/vectors.h"
#include "transports/van.h"

namespace bps {
namespace {

constexpr size_t kLine = 64;
constexpr size_t kProbes = 16;
constexpr double kDensestWorthwhile = 0.875;
constexpr size_t kSmallestWorthwhile = 1024;
constexpr size_t kPrefetchDistance = 1024;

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

// Finds the runs of a chunk. If its last line is partial, that line always counts as present.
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

void Runs::check() const {
  if (dense_bytes > kMaxPayload) throw Garbled();
  size_t earliest = 0;
  for (const Run run : runs) {
    if (run.first < earliest || run.length == 0 || end_of(run) > lines_in(dense_bytes)) {
      throw Garbled();
    }
    earliest = end_of(run) + 1;
  }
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

bool Runs::are_worthwhile() const {
  const auto bytes = static_cast<double>(runs.size() * sizeof(Run) + value_bytes());
  return dense_bytes >= kSmallestWorthwhile &&
         bytes <= kDensestWorthwhile * static_cast<double>(dense_bytes);
}

Lines Lines::without_zeros(const Buffer& dense, Pool& pool) {
  if (density_of(dense) >= kDensestWorthwhile) return all_of(dense);
  Runs found = scan(dense);
  if (!found.are_worthwhile()) return all_of(dense);
  Buffer values = pool.take(found.value_bytes());
  std::byte* end = values.data();
  for (const Run run : found.runs) {
    end = std::copy_n(dense.data() + run.first * kLine, bytes_of(run, dense.size()), end);
  }
  return {std::move(found), std::move(values)};
}

void Lines::widen(const Runs& wider, std::byte* target, bool target_is_zero) const {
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

Buffer Lines::widened(const Runs& wider, Pool& pool) const {
  const size_t bytes = wider.value_bytes();
  if (bytes == values.size()) return values;
  Buffer target = pool.take(bytes);
  widen(wider, target.data());
  return target;
}

double density_of(const Buffer& dense) {
  if (dense.size() < kSmallestWorthwhile) return 1;
  size_t kept = 0;
  for (uint32_t probe = 1; probe <= kProbes; ++probe) {
    kept +=
        has_bits(dense.data() + position_of_sample(probe, dense.size() / kLine) * kLine) ? 1U : 0U;
  }
  return static_cast<double>(kept) / kProbes;
}

}  // namespace bps
