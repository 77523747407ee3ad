// Decodes recordings and status answers. These functions keep no state, so any thread may call
// them.
#pragma once

#include <optional>
#include <string_view>

#include "ps_core/telemetry/records.h"

namespace bps {

// The records of one file, sorted by their type. Each list is in the order of the file.
struct Recording {
  IdentityRecord opening;
  std::vector<ClockRecord> clocks;
  std::vector<Sample> samples;
  std::vector<StepRecord> steps;
  std::vector<WaitRecord> waits;
  std::vector<OperationRecord> operations;
  std::vector<ServiceRecord> services;
  std::vector<LostServerRecord> lost_servers;
  std::string failure;  // Empty unless the generation has failed.
};

// Reads a file's bytes up to the last whole record, since a crash may cut a file anywhere. Returns
// nothing if even the first record is incomplete. With `only_identity` it stops after that record.
// Throws a Failure for a foreign file, another version or damage. Its text follows the file's name.
std::optional<Recording> read_recording(std::string_view bytes, bool only_identity);

// What a rank or a server sends when the scheduler asks for its status.
struct StatusAnswer {
  Identity identity;
  Sample sample;

  template <typename Self>
  static auto fields(Self& self) {
    return std::tie(self.identity, self.sample);
  }
};

// Returns nothing if the bytes are empty or damaged.
std::optional<StatusAnswer> read_status_answer(std::string_view bytes);

}  // namespace bps
