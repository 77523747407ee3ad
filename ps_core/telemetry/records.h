// The format of a recording. A file starts with kRecordingMagic and kRecordingVersion. Each record
// that follows is a Record byte, a 32-bit size, and the record's fields in the order of `fields`.
// Times are seconds on the recording process's monotonic clock, unless a comment says otherwise.
#pragma once

#include "ps_core/telemetry/sample.h"

namespace bps {

constexpr uint64_t kRecordingMagic = 0x4543415254535042;  // "BPSTRACE"
// A Sample of version 2 lacks its last three fields, on tables. One of version 1 also lacks
// `saved`.
constexpr uint32_t kRecordingVersion = 3;

enum class Record : uint8_t {
  kIdentity,    // IdentityRecord. It is the first record, and comes only once.
  kClock,       // ClockRecord
  kSample,      // Sample
  kStep,        // StepRecord
  kWait,        // WaitRecord
  kOperation,   // OperationRecord
  kService,     // ServiceRecord
  kFailure,     // A string that says why the generation has ended.
  kLostServer,  // LostServerRecord
};

// Whose recording this is, and when it began.
struct IdentityRecord {
  double began = 0;
  double calendar = 0;  // The same moment, in seconds since 1970.
  Identity identity;

  template <typename Self>
  static auto fields(Self& self) {
    return std::tie(self.began, self.calendar, self.identity);
  }
};

// One round trip in which the process asked the scheduler for the time.
struct ClockRecord {
  double asked_at = 0;
  double scheduler_time = 0;  // On the scheduler's clock.
  double answered_at = 0;

  template <typename Self>
  static auto fields(Self& self) {
    return std::tie(self.asked_at, self.scheduler_time, self.answered_at);
  }
};

// The start of a training step, with the rank's totals at that moment.
struct StepRecord {
  double began = 0;
  Totals totals;

  template <typename Self>
  static auto fields(Self& self) {
    return std::tie(self.began, self.totals);
  }
};

// A period in which the rank was blocked on a result.
struct WaitRecord {
  double began = 0;
  double ended = 0;

  template <typename Self>
  static auto fields(Self& self) {
    return std::tie(self.began, self.ended);
  }
};

// An operation that has ended.
struct OperationRecord {
  double began = 0;    // This rank submitted it.
  double matched = 0;  // All of its ranks had submitted it.
  double ended = 0;
  uint64_t step = 0;
  uint64_t bytes = 0;
  uint64_t plan = 0;  // The id that its chunks carry, which links it to ServiceRecords.
  uint8_t kind = 0;   // A value of Kind.
  bool failed = false;
  std::string name;

  template <typename Self>
  static auto fields(Self& self) {
    return std::tie(self.began, self.matched, self.ended, self.step, self.bytes, self.plan,
                    self.kind, self.failed, self.name);
  }
};

// Consecutive chunks of one operation that an I/O thread has summed.
struct ServiceRecord {
  double began = 0;
  double ended = 0;
  double work = 0;  // The seconds of that period that were spent on the chunks.
  uint64_t bytes = 0;
  uint64_t plan = 0;
  uint32_t io_thread = 0;

  template <typename Self>
  static auto fields(Self& self) {
    return std::tie(self.began, self.ended, self.work, self.bytes, self.plan, self.io_thread);
  }
};

// The moment at which the process learned that the job had lost a server.
struct LostServerRecord {
  double time = 0;
  std::string name;  // As in messages: "server 0 (host, address)".

  template <typename Self>
  static auto fields(Self& self) {
    return std::tie(self.time, self.name);
  }
};

}  // namespace bps
