// Owners of libibverbs's objects, and an open port's attributes. The van's thread owns them.
#pragma once

#include <infiniband/verbs.h>

#include <cerrno>
#include <system_error>

#include "transports/verbs/ports.h"

namespace bps::verbs {

template <auto Destroy>
struct Destroyer {
  template <typename T>
  void operator()(T* object) const {
    Destroy(object);
  }
};

template <typename T, auto Destroy>
using Owned = std::unique_ptr<T, Destroyer<Destroy>>;

// Checks a call that returns an error number. A negative one means that errno has it.
inline void check(int error, const std::string& action) {
  if (error == 0) return;
  throw std::system_error(error < 0 ? errno : error, std::generic_category(), "cannot " + action);
}

template <typename T>
T* check(T* created, const std::string& action) {
  check(created == nullptr ? -1 : 0, action);
  return created;
}

struct Device {
  Device(ibv_device* device, Choice chosen, const rdma::Request& request);

  Choice choice;
  std::string name;
  Owned<ibv_context, ibv_close_device> context;
  Owned<ibv_pd, ibv_dealloc_pd> domain;
  ibv_device_attr limits{};
  ibv_port_attr port{};
  DeviceOptions options;
  uint8_t ack_timeout;  // The timeout is 4.096 µs x 2^ack_timeout.
};

struct Registration final : rdma::Region {
  std::shared_ptr<Device> device;
  Owned<ibv_mr, ibv_dereg_mr> region;
};

inline ibv_sge piece_of(const Buffer& buffer, const rdma::Region& region) {
  return {reinterpret_cast<uintptr_t>(buffer.data()), static_cast<uint32_t>(buffer.size()),
          static_cast<const Registration&>(region).region->lkey};
}

}  // namespace bps::verbs
