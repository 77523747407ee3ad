// Owners of descriptors and memory mappings, for any thread. A forked child inherits none of them:
// if the child kept a socket open, peers would not see its parent die.
#pragma once

#include <cstddef>
#include <cstdint>
#include <functional>
#include <string>
#include <utility>

namespace bps {

std::string describe_errno(int error);
[[noreturn]] void throw_errno(const std::string& action);

class Fd {
 public:
  Fd() = default;
  // Runs `create` where no fork can come between it and the descriptor's registration.
  // If it returns -1, the result is not valid() and errno is kept.
  static Fd open(const std::function<int()>& create);
  static Fd open_or_throw(const std::string& action, const std::function<int()>& create);

  Fd(Fd&& other) noexcept : fd_(std::exchange(other.fd_, -1)) {}
  Fd& operator=(Fd&& other) noexcept {
    std::swap(fd_, other.fd_);
    return *this;
  }
  ~Fd();

  int get() const { return fd_; }
  bool valid() const { return fd_ >= 0; }

 private:
  int fd_ = -1;
};

class Mapping {
 public:
  // Maps private zeroed memory, or the file `shared` if that is given.
  explicit Mapping(size_t size, const Fd* shared = nullptr);
  Mapping(const Mapping&) = delete;
  Mapping& operator=(const Mapping&) = delete;
  ~Mapping();

  std::byte* data() const { return data_; }

 private:
  std::byte* data_;
  size_t size_;
};

uint64_t random_id();

}  // namespace bps
