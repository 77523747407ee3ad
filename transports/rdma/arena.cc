#include "transports/rdma/arena.h"

#include <sys/mman.h>

#include <algorithm>
#include <optional>
#include <system_error>

#include "transports/system.h"

namespace bps::rdma {
namespace {

constexpr size_t kMaxUnits = 64;

uint64_t lowest_bits(size_t count) {
  return count < kMaxUnits ? (uint64_t{1} << count) - 1 : ~uint64_t{0};
}

}  // namespace

class Arena::Segment : public std::enable_shared_from_this<Segment> {
 public:
  Segment(size_t unit, size_t units)
      : mapping_(unit * units),
        slab_{mapping_.data(), unit * units},
        unit_(unit),
        free_(lowest_bits(units)) {}

  const Slab& slab() const { return slab_; }
  size_t free_bytes() const { return static_cast<size_t>(__builtin_popcountll(free_)) * unit_; }

  // Takes the lowest units that fit, so that few pages are in use and those stay in cache.
  Buffer take(size_t size) {
    const size_t units = (size + unit_ - 1) / unit_;
    uint64_t starts = free_;
    for (size_t i = 1; i < units && starts != 0; ++i) starts &= free_ >> i;
    if (starts == 0) return {};
    const auto first = static_cast<size_t>(__builtin_ctzll(starts));
    Block& block = blocks_[first];
    block.segment = shared_from_this();
    block.units = lowest_bits(units) << first;
    free_ &= ~block.units;
    return {slab_.base + first * unit_, size, &block};
  }

 private:
  struct Block final : Lease {
    const Slab* slab() const override { return &segment->slab_; }
    void returned() noexcept override {
      const std::shared_ptr<Segment> owner = std::move(segment);
      owner->free_ |= units;
    }
    std::shared_ptr<Segment> segment;
    uint64_t units = 0;
  };

  Mapping mapping_;
  Slab slab_;
  size_t unit_;
  uint64_t free_;  // A bit for each unit.
  std::array<Block, kMaxUnits> blocks_;
};

Arena::Arena(const Shape& shape, Registrar& registrar) : shape_(shape), registrar_(registrar) {
  (shape_.lends ? reserve_ : segments_.emplace_back()) = make_segment(shape_.least_units);
  shape_.limit = std::max(shape_.limit - shape_.limit % bytes_, bytes_);
}

std::shared_ptr<Arena::Segment> Arena::make_segment(size_t units) {
  auto segment = std::make_shared<Segment>(shape_.unit, units);
  registrar_.add(segment->slab(), shape_.lends);
  bytes_ += segment->slab().size;
  return segment;
}

bool Arena::grow() {
  std::optional<std::system_error> refusal;
  const size_t room = limit() - std::min(limit(), bytes_);
  for (size_t units = std::min(room / shape_.unit, kMaxUnits); units >= shape_.least_units;
       units /= 2) {
    try {
      segments_.push_back(make_segment(units));
      return true;
    } catch (const std::system_error& error) {
      refusal = error;
    }
  }
  if (refusal) {
    shape_.limit = bytes_ - std::min(bytes_, stranded_bytes_);
    registrar_.on_refused(*refusal);
  }
  return false;
}

void Arena::grow_to(size_t bytes) {
  while (bytes_ < bytes && grow()) {
  }
}

Buffer Arena::take(size_t size) {
  if (shape_.lends) tidy_up();
  for (const auto& segment : segments_) {
    if (Buffer buffer = segment->take(size); !buffer.empty()) return buffer;
  }
  if (grow()) return segments_.back()->take(size);
  return reserve_ != nullptr ? reserve_->take(size) : Buffer();
}

bool Arena::can_spare(const Buffer& buffer) const {
  if (reserve_ == nullptr || buffer.slab() == &reserve_->slab()) return false;
  size_t room = limit() - std::min(limit(), bytes_) + reserve_->free_bytes();
  for (size_t i = 0; i < segments_.size() && room < limit() / 4; ++i) {
    room += segments_[i]->free_bytes();
  }
  return room >= limit() / 4;
}

void Arena::write_off(const Buffer& buffer) {
  const auto retire_if_home = [&](std::shared_ptr<Segment>& segment) {
    if (segment == nullptr || &segment->slab() != buffer.slab()) return;
    bytes_ -= segment->slab().size;
    retired_.push_back(std::exchange(segment, nullptr));
  };
  retire_if_home(reserve_);
  std::for_each(segments_.begin(), segments_.end(), retire_if_home);
  segments_.erase(std::remove(segments_.begin(), segments_.end(), nullptr), segments_.end());
}

// A software provider may be halfway through a write, and go on without asking for the key again.
// That is why the addresses of a retired segment must stay mapped.
void Arena::tidy_up() {
  for (auto segment = retired_.begin(); segment != retired_.end();) {
    const Slab& slab = (*segment)->slab();
    if ((*segment)->free_bytes() != slab.size) {
      ++segment;
      continue;
    }
    registrar_.remove(slab);
    madvise(slab.base, slab.size, MADV_DONTNEED);
    emptied_.push_back(std::move(*segment));
    segment = retired_.erase(segment);
  }
  try {
    if (reserve_ == nullptr) reserve_ = make_segment(shape_.least_units);
  } catch (const std::system_error& error) {
    registrar_.on_refused(error);  // There will be room once the old reserve is empty.
  }
}

}  // namespace bps::rdma
