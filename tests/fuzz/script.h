// A fuzzer's input, read as a sequence of choices. Past the input's end, every choice is zero.
#pragma once

#include <algorithm>
#include <cstring>
#include <vector>

#include "tests/support/native/bytes.h"
#include "transports/pool.h"
#include "transports/van.h"

namespace bps::test {

class Script {
 public:
  Script(const uint8_t* data, size_t size) : next_(data), end_(data + size) {}

  bool is_over() const { return next_ == end_; }

  template <typename T>
  T get() {
    T value{};
    read(&value, sizeof value);
    return value;
  }
  uint32_t below(size_t limit) { return static_cast<uint32_t>(get<uint8_t>() % limit); }
  bool flag() { return below(2) != 0; }
  template <typename T>
  T one_of(std::initializer_list<T> choices) {
    return choices.begin()[below(choices.size())];
  }

  Bytes bytes() {
    Bytes taken(get<uint8_t>());
    read(taken.data(), taken.size());
    return taken;
  }
  // Repeats a short pattern, so that a short input can stand for a long message.
  Bytes repeated(size_t size) {
    Bytes filled = bytes();
    const size_t period = filled.size();
    filled.resize(size);
    for (size_t done = period; done != 0 && done < size; done *= 2) {
      std::memcpy(&filled[done], filled.data(), std::min(done, size - done));
    }
    return filled;
  }

  // Makes up to three changes. A message that is nearly right gets furthest into the code.
  void garble(Bytes& message, size_t max_bytes = kMaxPayload) {
    for (uint32_t changes = below(4); changes != 0; --changes) {
      const uint32_t how = below(8);
      const size_t at = (flag() ? get<uint16_t>() : get<uint8_t>()) % (message.size() + 1);
      if (how < 5) {
        read(message.data() + at, std::min(size_t{1} << how, message.size() - at));
      } else if (how == 5) {
        message.resize(at);
      } else {
        const Bytes added = how == 6 ? bytes() : repeated(get<uint32_t>() % (max_bytes + 1));
        Bytes longer(message.size() + added.size());
        const auto cut = message.begin() + static_cast<ptrdiff_t>(at);
        auto end = std::copy(message.begin(), cut, longer.begin());
        std::copy(cut, message.end(), std::copy(added.begin(), added.end(), end));
        longer.resize(std::min(longer.size(), max_bytes));
        message = std::move(longer);
      }
    }
  }

  // A changed copy of a message.
  Buffer garbled(const Buffer& good, size_t max_bytes) {
    Bytes message = copy_of(good);
    garble(message, max_bytes);
    return buffer_of(message);
  }

 private:
  void read(void* target, size_t size) {
    size = std::min(size, static_cast<size_t>(end_ - next_));
    if (size != 0) std::memcpy(target, next_, size);
    next_ += size;
  }

  const uint8_t* next_;
  const uint8_t* end_;
};

// The whole of a target for a decoder, which may refuse its input only by throwing Garbled.
inline int play_until_garbled(const uint8_t* data, size_t size, void (*play)(Script&, Pool&)) {
  Script script(data, size);
  Pool pool;
  try {
    play(script, pool);
  } catch (const Garbled&) {
    return 0;
  }
  return 0;
}

}  // namespace bps::test
