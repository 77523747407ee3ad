// The label of a message between endpoints.
#pragma once

#include <cstring>

#include "ps_core/data/signature.h"
#include "transports/van.h"

namespace bps {

enum class Message : uint8_t {
  // Links. In a hello, `id` is the job, `chunk` the sender's endpoint and `epoch` the receiver's.
  kHello,
  kPing,
  kPong,
  // Matching, from a rank to its host's owner of the name to the name's home, and back.
  // `id` is the asker's token.
  kOffer,
  kHostOffer,
  kWithdrawal,
  kHostWithdrawal,
  kHostAnswer,
  kAnswer,
  // A rank, or every rank of a host, has begun its join() of the number `id`.
  kJoined,
  kHostJoined,
  // Chunks, from a rank to its host's owner of the stripe to the site that serves, and back.
  // `id` is the strand's. `extra` is a Route on the way there, and on the way back how many
  // nanoseconds the host's piece waited for the others. A host result's `detail` is the share of
  // the chunk's bytes that crossed the link, out of kFullDensity.
  kPart,
  kPush,
  kResult,
  kHostResult,
  kRecipe,    // For the parcel that this sender sends next.
  kFragment,  // Of the payload of the sender's next other message. `id` is the size of that, and
              // `extra` the offset.
  // So that a spare server can be lost. See custody.h.
  kAskTally,
  kTally,
  kRescue,  // A result that the lost server had sent, with its header.
  kRedone,  // The sender has sent all that it had for the latest loss.
  // Stored values. `id` is the asker's token and `extra` the key.
  kPut,
  kStored,
  kGet,
  kValue,
  kNoValue,
};

constexpr uint8_t kFullDensity = 255;

struct Header {
  Message message = Message::kHello;
  Op op = Op::kSum;
  DType dtype = DType::kUInt8;
  uint8_t detail = 0;
  uint32_t chunk = 0;
  uint64_t id = 0;
  uint64_t extra = 0;
  uint32_t tally = 0;  // To a spare, the results that came from it. From it, those that all have.
  uint16_t stripe = 0;
  uint16_t epoch = 0;  // Of the chunk's plan.

  Header as(Message other) const {
    Header header = *this;
    header.message = other;
    return header;
  }
  Label label() const {
    Label label;
    std::memcpy(label.data(), this, sizeof label);
    return label;
  }
  static Header from(const Label& label) {
    Header header;
    std::memcpy(static_cast<void*>(&header), label.data(), sizeof label);
    return header;
  }
};

static_assert(sizeof(Header) == sizeof(Label));

// What a piece is: the elements, those without their runs of zeros, or what a Recipe says.
enum class Form : uint8_t { kDense, kPacked, kParcel };

// Who takes part in a chunk or a match. It travels with each piece, so that the endpoints on the
// way need not belong to the group, or know of it.
struct Route {
  uint32_t meeting_point = 0;  // The endpoint that takes a piece from each host.
  uint32_t hosts = 1;
  uint32_t ranks_here = 1;    // On the sender's host.
  bool shared_hosts = false;  // Some host has several.
  bool whole_job = false;     // Ranks that have called join() are missing, but count in an average.
  bool wants_result = true;
  Form form = Form::kDense;

  void write(Header& header) const {
    header.extra = uint64_t{meeting_point} << 2 * kBits | uint64_t{hosts} << kBits | ranks_here;
    header.detail = static_cast<uint8_t>((shared_hosts ? 1 : 0) | (whole_job ? 2 : 0) |
                                         (wants_result ? 4 : 0) | static_cast<int>(form) << 3);
  }
  static Route of(const Header& header) {
    const auto field = [&](int shift) {
      return static_cast<uint32_t>(header.extra >> shift) & ((1U << kBits) - 1);
    };
    const auto flag = [&](int bit) { return (header.detail & bit) != 0; };
    const auto point = static_cast<uint32_t>(header.extra >> 2 * kBits);
    return {point,
            field(kBits),
            field(0),
            flag(1),
            flag(2),
            flag(4),
            static_cast<Form>(header.detail >> 3)};
  }

 private:
  static constexpr int kBits = 20;
};

}  // namespace bps
