#include "ps_core/telemetry/reader.h"

#include <algorithm>
#include <cmath>
#include <stdexcept>

#include "ps_core/failure.h"
#include "transports/wire.h"

namespace bps {
namespace {

constexpr size_t kFileHeaderBytes = sizeof kRecordingMagic + sizeof kRecordingVersion;
constexpr size_t kRecordHeaderBytes = sizeof(Record) + sizeof(uint32_t);

// Says what is wrong with a record.
class Damage : public std::runtime_error {
 public:
  using runtime_error::runtime_error;
};

// The reader borrows the bytes, and never writes to them.
Reader reader_of(std::string_view bytes) {
  return Reader({reinterpret_cast<std::byte*>(const_cast<char*>(bytes.data())), bytes.size(), {}});
}

// Whether every floating-point field is finite, at any depth.
template <typename T>
bool is_finite(const T& value);

bool is_finite(const std::string& /*text*/) { return true; }

template <typename T>
bool is_finite(const std::vector<T>& items) {
  return std::all_of(items.begin(), items.end(), [](const T& item) { return is_finite(item); });
}

template <typename T>
bool is_finite(const T& value) {
  if constexpr (std::is_floating_point_v<T>) {
    return std::isfinite(value);
  } else if constexpr (std::is_integral_v<T>) {
    return true;
  } else {
    return std::apply([](const auto&... field) { return (is_finite(field) && ...); },
                      T::fields(value));
  }
}

template <typename T>
T decode(std::string_view bytes) {
  try {
    T value = reader_of(bytes).get<T>();
    if (!is_finite(value)) throw Damage("a number is not finite");
    return value;
  } catch (const Garbled&) {
    throw Damage("it is too short");
  }
}

Sample decode_sample(std::string_view bytes, uint32_t version) {
  const Sample empty;
  std::string whole(bytes);
  if (version < 2) whole += Writer(empty.saved).bytes();
  if (version < 3) {
    whole += Writer(empty.tables, empty.sent_for_tables, empty.received_for_tables).bytes();
  }
  return decode<Sample>(whole);
}

void add_record(Recording& recording, Record type, std::string_view bytes, uint32_t version) {
  switch (type) {
    case Record::kClock:
      return recording.clocks.push_back(decode<ClockRecord>(bytes));
    case Record::kSample:
      return recording.samples.push_back(decode_sample(bytes, version));
    case Record::kStep:
      return recording.steps.push_back(decode<StepRecord>(bytes));
    case Record::kWait:
      return recording.waits.push_back(decode<WaitRecord>(bytes));
    case Record::kOperation:
      return recording.operations.push_back(decode<OperationRecord>(bytes));
    case Record::kService:
      return recording.services.push_back(decode<ServiceRecord>(bytes));
    case Record::kLostServer:
      return recording.lost_servers.push_back(decode<LostServerRecord>(bytes));
    case Record::kFailure:
      recording.failure = decode<std::string>(bytes);
      return;
    case Record::kIdentity:
      break;
  }
  throw Damage("a record has the type " + std::to_string(static_cast<int>(type)));
}

// Returns the format's version, or nothing if the file ends within its header.
std::optional<uint32_t> read_file_header(std::string_view bytes) {
  const std::string_view start = bytes.substr(0, sizeof kRecordingMagic);
  if (Writer(kRecordingMagic).bytes().compare(0, start.size(), start) != 0) {
    throw Failure(Cause::kUsage, "is not a recording.");
  }
  if (bytes.size() < kFileHeaderBytes) return std::nullopt;
  const auto version = decode<uint32_t>(bytes.substr(sizeof kRecordingMagic));
  if (version >= 1 && version <= kRecordingVersion) return version;
  throw Failure(Cause::kUsage, "has the format version " + std::to_string(version) +
                                   ", but this byteps_like reads only versions 1 to " +
                                   std::to_string(kRecordingVersion) +
                                   ". Use the release that recorded it, or a later one.");
}

std::optional<Recording> read_records(std::string_view bytes, uint32_t version,
                                      bool only_identity) {
  std::optional<Recording> recording;
  while (bytes.size() >= kRecordHeaderBytes && !(recording && only_identity)) {
    Reader header = reader_of(bytes);
    const auto type = header.get<Record>();
    const auto size = header.get<uint32_t>();
    // A process's crash may leave half a record at the end, and a host's crash may leave zeros.
    if (size == 0 || size > header.left()) break;
    const std::string_view record = bytes.substr(kRecordHeaderBytes, size);
    bytes.remove_prefix(kRecordHeaderBytes + size);
    if (recording) {
      add_record(*recording, type, record, version);
    } else if (type == Record::kIdentity) {
      recording = Recording{};
      recording->opening = decode<IdentityRecord>(record);
    } else {
      throw Damage("it does not say whose it is");
    }
  }
  return recording;
}

}  // namespace

std::optional<Recording> read_recording(std::string_view bytes, bool only_identity) {
  const std::optional<uint32_t> version = read_file_header(bytes);
  if (!version) return std::nullopt;
  try {
    return read_records(bytes.substr(kFileHeaderBytes), *version, only_identity);
  } catch (const Damage& damage) {
    throw Failure(Cause::kUsage, std::string("is damaged: ") + damage.what() +
                                     ". Move it away to see the others.");
  }
}

std::optional<StatusAnswer> read_status_answer(std::string_view bytes) {
  try {
    return decode<StatusAnswer>(bytes);
  } catch (const Damage&) {
    return std::nullopt;
  }
}

}  // namespace bps
