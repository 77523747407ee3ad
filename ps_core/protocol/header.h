// The header of a message between endpoints, and a typed view of it for each kind of message.
//
// A header fills a van's 32-byte label. To fit, four of its fields mean different things in
// different messages. Code outside this file reaches those four only through the views below:
//
//   Fragment{total_bytes, offset}.header()     makes a header
//   route.write(header)                        sets a view's fields in an existing header
//   Route::of(header).hosts                    reads a field
//
// These are plain values, which belong to no thread.
#pragma once

#include "ps_core/protocol/signature.h"
#include "transports/van.h"

namespace bps {

// Each comment names the views that apply to the header, and then the payload.
enum class Message : uint8_t {
  // Setting up a link, and measuring its round trip. See endpoint/mesh.h.
  kHello,  // Hello.
  kPing,
  kPong,

  // Matching. A request goes from a rank to its host's matcher, and on to the matcher on the name's
  // home host. The answer returns the same way. See match/matcher.h.
  kMatchRequest,      // RequestId and Route. A MatchRequest.
  kHostMatchRequest,  // The same, merged for all ranks of a host.
  kWithdrawal,        // RequestId and Route. A MatchKey.
  kHostWithdrawal,    // The same, passed on to the home host.
  kHostAnswer,        // Answer. The payload depends on the MatchOutcome.
  kAnswer,            // The same, passed on to a rank.
  kJoined,            // JoinCount. A rank has called join().
  kHostJoined,        // JoinCount. Every rank of a host has called join().

  // Chunks. A rank's piece goes to its host's relay, which pushes the host's piece to the summing
  // site. The result returns the same way. See exchange/README.md.
  kRankPiece,   // ChunkKey and Route. The rank's piece.
  kPush,        // ChunkKey, Route and Packing. The host's piece.
  kResult,      // ChunkKey, SiteResult and Packing. The result.
  kHostResult,  // ChunkKey and HostResult. The result, passed on to a rank.
  kChunkSpec,   // The ChunkSpec of the encoded chunk that this sender sends next.
  kFragment,    // Fragment. A part of the payload of this sender's next other message.

  // Surviving the loss of a spare server. See recovery/replay_log.h.
  kAckRequest,    // A spare server asks a host for its ack count.
  kAck,           // The answer, in Header::ack_count.
  kReplayResult,  // A kResult that the lost server had sent, with its original header.
  kReplayDone,    // The sender has replayed all that it had for the latest loss.
};

struct Header {
  Message message = Message::kHello;
  Op op = Op::kSum;
  DType dtype = DType::kUInt8;

  // The four fields that belong to the views.
  uint8_t detail = 0;
  uint32_t chunk = 0;
  uint64_t id = 0;
  uint64_t extra = 0;

  // From a host to a spare server: how many results the host has received from that server.
  // From a spare server to a host: how many of its results for that host have reached all hosts.
  uint32_t ack_count = 0;
  uint16_t stripe = 0;
  uint16_t server_version = 0;  // Of the chunk's plan. See topology/server_table.h.

  // The same header, for another kind of message.
  Header as(Message other) const {
    Header header = *this;
    header.message = other;
    return header;
  }
  Label label() const { return to_label(*this); }
  static Header from(const Label& label) { return load<Header>(label.data()); }
};

// The first message on a link, from the endpoint that connects.
struct Hello {
  uint64_t job;
  uint32_t sender;          // An endpoint.
  uint16_t server_version;  // Of the receiver. It tells a replacement from its predecessor.

  Header header() const {
    Header header{Message::kHello};
    header.id = job;
    header.chunk = sender;
    header.server_version = server_version;
    return header;
  }
  static Hello of(const Header& header) { return {header.id, header.chunk, header.server_version}; }
};

// A part of a payload that is too large for one message.
struct Fragment {
  uint64_t total_bytes;  // Of the whole payload.
  uint64_t offset;

  Header header() const {
    Header header{Message::kFragment};
    header.id = total_bytes;
    header.extra = offset;
    return header;
  }
  static Fragment of(const Header& header) { return {header.id, header.extra}; }
};

// The number by which the sender of a match request will know the answer.
struct RequestId {
  uint64_t value;

  void write(Header& header) const { header.id = value; }
  static RequestId of(const Header& header) { return {header.id}; }
};

// How a match ended. This decides what the answer's payload is.
enum class MatchOutcome : uint8_t {
  kResult,    // The result's bytes. For an allgather, the list of its Blocks comes first.
  kPlan,      // A Plan.
  kRefusal,   // The text of MatchRequest::refusal().
  kWithdrawn  // No payload.
};

struct Answer {
  uint64_t request_id;
  MatchOutcome outcome;

  Header header(Message message) const {
    Header header{message};
    header.id = request_id;
    header.detail = static_cast<uint8_t>(outcome);
    return header;
  }
  static Answer of(const Header& header) {
    return {header.id, static_cast<MatchOutcome>(header.detail)};
  }
};

// How often the sender has called join(), the latest call included.
struct JoinCount {
  uint64_t value;

  Header header(Message message) const {
    Header header{message};
    header.id = value;
    return header;
  }
  static JoinCount of(const Header& header) { return {header.id}; }
};

// Identifies a chunk in the whole job.
struct ChunkKey {
  uint64_t flow;   // The id of its flow. See schedule/chunk_schedule.h.
  uint32_t index;  // Its number in that flow.

  bool operator==(const ChunkKey& other) const {
    return flow == other.flow && index == other.index;
  }
  void write(Header& header) const {
    header.id = flow;
    header.chunk = index;
  }
  static ChunkKey of(const Header& header) { return {header.id, header.chunk}; }
};

// Who takes part in a chunk or in a match. Each piece and each request carries its Route, so the
// endpoints on the way need not belong to the group, or even know of it.
struct Route {
  // `detail` holds four flags.
  static constexpr int kSharedHosts = 1;
  static constexpr int kWholeJob = 2;
  static constexpr int kWantsResult = 4;
  static constexpr int kEncoded = 8;
  // `extra` holds the destination, `hosts` and `ranks_here`. The last two have this many bits each.
  static constexpr int kCountBits = 20;

  uint32_t destination = 0;   // The endpoint that collects one piece or request from each host.
  uint32_t hosts = 1;         // How many hosts take part.
  uint32_t ranks_here = 1;    // How many ranks take part on the sender's host.
  bool shared_hosts = false;  // Several ranks take part on some host.
  bool whole_job = false;     // An average divides by all ranks, also those that called join().
  bool wants_result = true;   // If false, the sender gets a result without a payload.
  bool is_encoded = false;    // The bytes are whatever the chunk's ChunkSpec says.

  void write(Header& header) const {
    header.extra =
        uint64_t{destination} << 2 * kCountBits | uint64_t{hosts} << kCountBits | ranks_here;
    header.detail =
        static_cast<uint8_t>((shared_hosts ? kSharedHosts : 0) | (whole_job ? kWholeJob : 0) |
                             (wants_result ? kWantsResult : 0) | (is_encoded ? kEncoded : 0));
  }
  static Route of(const Header& header) {
    constexpr uint32_t kCountMask = (1U << kCountBits) - 1;
    Route route;
    route.destination = static_cast<uint32_t>(header.extra >> 2 * kCountBits);
    route.hosts = static_cast<uint32_t>(header.extra >> kCountBits) & kCountMask;
    route.ranks_here = static_cast<uint32_t>(header.extra) & kCountMask;
    route.shared_hosts = (header.detail & kSharedHosts) != 0;
    route.whole_job = (header.detail & kWholeJob) != 0;
    route.wants_result = (header.detail & kWantsResult) != 0;
    route.is_encoded = (header.detail & kEncoded) != 0;
    return route;
  }
};

// How the payload of a push or a result crosses its link. See endpoint/packer.h.
struct Packing {
  // `detail` holds these flags, above those of a Route.
  static constexpr int kPacked = 16;
  static constexpr int kSenderHasTime = 32;

  bool is_packed;
  bool sender_has_time;  // It would like to get chunks in the plane code.

  void write(Header& header) const {
    header.detail =
        static_cast<uint8_t>((header.detail & (kPacked - 1)) | (is_packed ? kPacked : 0) |
                             (sender_has_time ? kSenderHasTime : 0));
  }
  static Packing of(const Header& header) {
    return {(header.detail & kPacked) != 0, (header.detail & kSenderHasTime) != 0};
  }
};

// What a summing site tells a host with a chunk's result. It overwrites the push's Route.
struct SiteResult {
  uint64_t waited_ns;  // How long this host's piece waited there for the other hosts' pieces.

  void write(Header& header) const { header.extra = waited_ns; }
  static SiteResult of(const Header& header) { return {header.extra}; }
};

// What a relay tells its host's ranks with a chunk's result, so that they can size their windows.
struct HostResult {
  static constexpr uint8_t kFullDensity = 255;

  uint8_t density;     // kFullDensity x (bytes outside runs of zeros) / (bytes of the chunk).
  uint64_t waited_ns;  // As in SiteResult. Only its low 56 bits travel.
  // kFullDensity x (bytes of the coded result) / (bytes of the chunk).
  uint8_t size_on_link = kFullDensity;

  void write(Header& header) const {
    header.detail = density;
    header.extra = waited_ns << 8 | size_on_link;
  }
  static HostResult of(const Header& header) {
    return {header.detail, header.extra >> 8, static_cast<uint8_t>(header.extra)};
  }
};

}  // namespace bps
