// Serialization of messages: numbers are little-endian, and strings and lists have a 32-bit length
// in front. A struct can be written and read if its static function `fields` ties its members.
// Fields have no tags, so any change to that list changes the protocol. A Writer or a Reader
// belongs to the thread that has made it.
#pragma once

#include <cstring>
#include <optional>
#include <string>
#include <tuple>
#include <type_traits>
#include <vector>

#include "transports/pool.h"
#include "transports/van.h"

namespace bps {

static_assert(__BYTE_ORDER__ == __ORDER_LITTLE_ENDIAN__);

class Writer {
 public:
  template <typename... T>
  explicit Writer(const T&... values) {
    (put(values), ...);
  }

  template <typename T>
  void put(const T& value) {
    if constexpr (std::is_arithmetic_v<T> || std::is_enum_v<T>) {
      bytes_.append(reinterpret_cast<const char*>(&value), sizeof value);
    } else {
      std::apply([this](const auto&... field) { (this->put(field), ...); }, T::fields(value));
    }
  }
  void put(const std::string& text) {
    put(static_cast<uint32_t>(text.size()));
    bytes_ += text;
  }
  template <typename T>
  void put(const std::vector<T>& items) {
    put(static_cast<uint32_t>(items.size()));
    for (const T& item : items) put(item);
  }
  template <typename T>
  void put(const std::optional<T>& item) {
    put(item.has_value());
    if (item) put(*item);
  }

  // Writes the values as one string, which a reader can skip or pass on.
  template <typename... T>
  void put_sized(const T&... values) {
    put(uint32_t{0});
    const size_t start = size();
    (put(values), ...);
    const auto length = static_cast<uint32_t>(size() - start);
    std::memcpy(&bytes_[start - sizeof length], &length, sizeof length);
  }

  const std::string& bytes() const { return bytes_; }
  size_t size() const { return bytes_.size(); }
  Buffer finish(Pool& pool, const Buffer& tail = {}) const {
    Buffer buffer = pool.take(size() + tail.size());
    if (size() != 0) std::memcpy(buffer.data(), bytes_.data(), size());
    if (!tail.empty()) std::memcpy(buffer.data() + size(), tail.data(), tail.size());
    return buffer;
  }

 private:
  std::string bytes_;
};

// Reads what a Writer has written. It throws Garbled rather than read past the end.
class Reader {
 public:
  explicit Reader(Buffer buffer) : buffer_(std::move(buffer)) {}

  template <typename T>
  T get() {
    T value{};
    fill(value);
    return value;
  }
  Buffer rest() const { return buffer_.slice(position_, left()); }
  size_t left() const { return buffer_.size() - position_; }

 private:
  const char* take(size_t size) {
    if (size > left()) throw Garbled();
    position_ += size;
    return reinterpret_cast<const char*>(buffer_.data()) + position_ - size;
  }

  template <typename T>
  void fill(T& value) {
    if constexpr (std::is_arithmetic_v<T> || std::is_enum_v<T>) {
      std::memcpy(&value, take(sizeof value), sizeof value);
    } else {
      std::apply([this](auto&... field) { (this->fill(field), ...); }, T::fields(value));
    }
  }
  void fill(bool& value) { value = get<uint8_t>() != 0; }
  void fill(std::string& text) {
    const auto size = get<uint32_t>();
    text.assign(take(size), size);
  }
  template <typename T>
  void fill(std::vector<T>& items) {
    for (auto count = get<uint32_t>(); count != 0; --count) items.push_back(get<T>());
  }
  template <typename T>
  void fill(std::optional<T>& item) {
    if (get<bool>()) item = get<T>();
  }

  Buffer buffer_;
  size_t position_ = 0;
};

}  // namespace bps
