#include "tests/support/simulation/chronicle.h"

#include "ps_core/thread.h"

namespace bps::test {
namespace {

std::pair<std::string, std::string> read_news(Control type, Reader& reader) {
  if (type == Control::kServerChange) {
    const auto change = reader.get<ServerChange>();
    return {"seat " + std::to_string(change.roster_index) + " of " + change.server.process,
            std::array{"lost", "replaced", "linked"}.at(change.kind)};
  }
  if (reader.left() == 0) return {"the first list", "complete"};
  const auto holder = reader.get<HolderNews>();
  return {"holder " + holder.process, std::array{"serving", "leaving", "lost"}.at(holder.state)};
}

}  // namespace

void Chronicle::note(const std::string& who, const std::string& what) {
  text_ += std::to_string(now()).substr(0, 7) + " " + who + ": " + what + "\n";
}

void Chronicle::note_violation(const std::string& what) {
  violations_ += what + "\n";
  note("VIOLATION", what);
}

SeenGeneration& Chronicle::note_briefing(const std::string& who, const Briefing& briefing) {
  const Roster& roster = briefing.roster;
  SeenGeneration& generation = generations_[roster.job];
  generation.number = roster.generation;
  std::string members;
  for (const Member& member : briefing.whole) {
    if (!member.is_server) generation.ranks.insert(member.process);
    members += " " + member.process;
  }
  note(who, "has roster " + std::to_string(roster.generation) + ":" + members);
  return generation;
}

// The generations that start are one chain: each goes on with ranks of the one before it, and a
// rank that has missed one never comes back.
void Chronicle::note_start(const std::string& who, SeenGeneration& generation) {
  note(who, "starts");
  if (std::exchange(generation.has_started, true)) return;
  if (!started_.emplace(generation.number, &generation).second) {
    return note_violation("Two generations have started with one number.");
  }
  std::set<std::string> earlier;
  const SeenGeneration* last = nullptr;
  for (const auto& [number, next] : started_) {
    bool goes_on = last == nullptr;
    for (const std::string& rank : next->ranks) {
      if (earlier.insert(rank).second || last == nullptr) continue;
      goes_on = true;
      if (last->ranks.count(rank) == 0) note_violation(rank + " has gone on apart from the job.");
    }
    if (!goes_on) note_violation("A generation has no rank of the one before it.");
    last = next;
  }
}

// All ranks get the same news in the same order, and nothing twice in a row about one subject.
void Chronicle::note_news(const std::string& who, SeenGeneration& generation, size_t index,
                          Control type, Reader& reader) {
  const auto news = read_news(type, reader);
  auto& known = generation.news;
  if (index < known.size()) {
    if (known[index] == news) return;
    return note_violation(who + " hears other news: " + news.first + " is " + news.second);
  }
  note(who, "is the first to hear that " + news.first + " is " + news.second);
  const auto last = std::find_if(known.rbegin(), known.rend(),
                                 [&](const auto& one) { return one.first == news.first; });
  if (last != known.rend() && *last == news) note_violation(who + " hears the same news twice.");
  known.push_back(news);
}

}  // namespace bps::test
