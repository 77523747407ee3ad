#include "transports/rdma/arena.h"

#include <algorithm>
#include <optional>
#include <system_error>

#include "transports/system.h"

namespace bps::rdma {
namespace {

constexpr size_t kMaxUnits = 64;

uint64_t lowest_bits(size_t count) { return ~uint64_t{0} >> (kMaxUnits - count); }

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

Arena::Arena(const Shape& shape, RegisterSlab register_slab, Refused refused)
    : shape_(shape), register_slab_(std::move(register_slab)), refused_(std::move(refused)) {
  add_segment(shape_.least_units);
  shape_.limit = std::max(shape_.limit, bytes_);
}

void Arena::add_segment(size_t units) {
  auto segment = std::make_shared<Segment>(shape_.unit, units);
  register_slab_(segment->slab());
  bytes_ += segment->slab().size;
  segments_.push_back(std::move(segment));
}

bool Arena::grow() {
  std::optional<std::system_error> refusal;
  for (size_t units = std::min((shape_.limit - bytes_) / shape_.unit, kMaxUnits);
       units >= shape_.least_units; units /= 2) {
    try {
      add_segment(units);
      return true;
    } catch (const std::system_error& error) {
      refusal = error;
    }
  }
  shape_.limit = bytes_;
  if (refusal) refused_(*refusal);
  return false;
}

Buffer Arena::take(size_t size) {
  for (size_t i = shape_.lends ? 1 : 0; i < segments_.size(); ++i) {
    if (Buffer buffer = segments_[i]->take(size); !buffer.empty()) return buffer;
  }
  return (grow() ? segments_.back() : segments_.front())->take(size);
}

bool Arena::can_spare(const Buffer& buffer) const {
  size_t room = shape_.limit - bytes_;
  for (const auto& segment : segments_) room += segment->free_bytes();
  return buffer.slab() != &segments_.front()->slab() && room >= shape_.limit / 4;
}

}  // namespace bps::rdma
