// Reads and writes plain values in memory that need not be aligned. Any thread may call these.
#pragma once

#include <cstring>

namespace bps {

template <typename T>
T load(const void* from) {
  T value;
  std::memcpy(&value, from, sizeof value);
  return value;
}

template <typename T>
void store(void* to, const T& value) {
  std::memcpy(to, &value, sizeof value);
}

}  // namespace bps
