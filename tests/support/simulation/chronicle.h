// What the members of a simulated job have seen, and the rules that must hold for it under any
// fault.
#pragma once

#include <map>
#include <set>

#include "ps_core/control/briefing.h"
#include "ps_core/control/job_record.h"

namespace bps::test {

struct SeenGeneration {
  enum Plan : uint8_t { kTrain, kSuspend, kFinish };

  uint32_t number = 0;
  std::set<std::string> ranks;
  bool has_started = false;
  Plan plan = kTrain;  // What each of its ranks does next. It changes once at most.
  // The longest list of news that some rank has. Each is a subject and what became of it.
  std::vector<std::pair<std::string, std::string>> news;
};

class Chronicle {
 public:
  void note(const std::string& who, const std::string& what);
  SeenGeneration& note_briefing(const std::string& who, const Briefing& briefing);
  void note_start(const std::string& who, SeenGeneration& generation);
  // This is that rank's news number `index`.
  void note_news(const std::string& who, SeenGeneration& generation, size_t index, Control type,
                 Reader& reader);
  void note_violation(const std::string& what);

  const std::map<uint32_t, SeenGeneration*>& started() const { return started_; }  // By number.
  const std::string& violations() const { return violations_; }
  const std::string& text() const { return text_; }

 private:
  std::map<uint64_t, SeenGeneration> generations_;
  std::map<uint32_t, SeenGeneration*> started_;
  std::string violations_;
  std::string text_;
};

}  // namespace bps::test
