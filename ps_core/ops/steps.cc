#include "ps_core/ops/steps.h"

#include <utility>

namespace bps {
namespace {

// After so many bursts in which no name was used again, the script is taken to make up a name for
// each call. Until then, the new names may be the layers of its first step.
constexpr uint64_t kMaxBurstsOfNewNames = 32;
// A tensor that repeats so often within one step becomes the marker, however small it is.
constexpr uint64_t kMaxTimesWithoutMarker = 256;

// Barriers, broadcasts and maxima, such as PyTorch's sync state, say nothing about steps.
bool may_be_gradient(const Operation& operation) {
  const Signature& signature = operation.signature;
  return signature.kind == Kind::kRows || signature.kind == Kind::kPut ||
         (reduces(signature.kind) && signature.op <= Op::kAverage && operation.bytes != 0);
}

uint64_t shape_key(const Operation& operation) {
  uint64_t key = mixed(operation.group->key(), operation.signature.type.bits);
  for (const int64_t length : operation.signature.shape) {
    key = mixed(key, static_cast<uint64_t>(length));
  }
  return key;
}

}  // namespace

bool Steps::has_one_off_name(const Operation& operation, uint64_t name_hash, bool is_first) {
  if (std::exchange(names_[name_hash % kRemembered], name_hash) == name_hash ||
      name_hash == marker_) {
    bursts_of_new_names_ = 0;
    return false;
  }
  if (operation.has_numbered_name) return true;
  if (is_first) ++bursts_of_new_names_;
  return bursts_of_new_names_ > kMaxBurstsOfNewNames;
}

bool Steps::count(const Operation& operation, uint64_t name_hash, bool is_first) {
  if (is_first) ++burst_;
  if (!may_be_gradient(operation)) return false;
  if (is_announced_) {
    step_ += is_due_ ? 1 : 0;
    return std::exchange(is_due_, false);
  }
  const bool by_shape = has_one_off_name(operation, name_hash, is_first);
  const uint64_t key = by_shape ? shape_key(operation) : name_hash;
  Tensor& tensor = tensors_[key % kRemembered];
  const bool is_known = tensor.key == key;
  if (by_shape && is_known && tensor.burst == burst_) return false;
  const uint64_t times = is_known && tensor.step == step_ ? tensor.times + 1 : 1;
  const bool outweighs = times * operation.bytes >= marker_bytes_;
  const bool is_rarer = is_known && step_ - tensor.step > 1 && operation.bytes > marker_bytes_;
  uint64_t begun = 0;  // A new marker's earlier repetitions count as steps too.
  if (step_ == 0 || key == marker_) {
    begun = 1;
  } else if (outweighs || times > kMaxTimesWithoutMarker) {
    begun = times - 1;
  }
  if (begun != 0 || is_rarer) {
    marker_ = key;
    marker_bytes_ = operation.bytes;
  }
  step_ += begun;
  tensor = {key, step_, burst_, begun != 0 ? 1 : times};
  return begun != 0;
}

}  // namespace bps
