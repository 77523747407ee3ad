// The label of a message between endpoints.
#pragma once

#include <cstring>

#include "ps_core/data/signature.h"
#include "transports/van.h"

namespace bps {

enum class Message : uint8_t {
  // Links. In a hello, `id` is the job and `chunk` the sender's endpoint.
  kHello,
  kPing,
  kPong,
  // Matching, from a rank to its host's owner of the name to the name's home, and back.
  // `id` is the asker's token.
  kOffer,
  kHostOffer,
  kHostAnswer,
  kAnswer,
  // Chunks, from a rank to its host's owner of the stripe to the site that serves, and back.
  // `id` is the plan's. `extra` is the stripe on the way there, and on the way back how many
  // nanoseconds the host's piece waited for the others.
  kPart,
  kPush,
  kResult,
  kHostResult,
  // Stored values. `id` is the asker's token and `extra` the key.
  kPut,
  kStored,
  kGet,
  kValue,
  kNoValue,
};

struct Header {
  Message message = Message::kHello;
  Kind kind = Kind::kSum;
  DType dtype = DType::kUInt8;
  uint8_t detail = 0;
  uint32_t chunk = 0;
  uint64_t id = 0;
  uint64_t extra = 0;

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

}  // namespace bps
