// Preloaded, this makes a real libfabric provider as demanding as the specification allows.
//
// It asks for every registration mode and for contexts, and aborts if they are not honoured. It
// refuses wait objects and some posts, lets posts overtake each other, and shuffles completions.
// As on EFA, a post to a dead peer never completes, and an endpoint needs an event queue that is
// read, and a long receive queue. These variables change it:
//
//   STRICT_FABRIC_FREE_REGIONS   A region need not be bound to an endpoint, which EFA allows too.
//   STRICT_FABRIC_CUT=PATH       It loses all posts in silence once that file exists.
//   STRICT_FABRIC_STUCK=write    The call that finds the first remote write never returns.
//   STRICT_FABRIC_STUCK=close    Closing an endpoint never returns.
#include <dlfcn.h>
#include <rdma/fabric.h>
#include <rdma/fi_domain.h>
#include <rdma/fi_endpoint.h>
#include <rdma/fi_errno.h>
#include <rdma/fi_rma.h>
#include <unistd.h>

#include <algorithm>
#include <cstdio>
#include <cstdlib>
#include <cstring>
#include <functional>
#include <list>
#include <map>
#include <memory>
#include <mutex>
#include <random>
#include <set>
#include <string>
#include <utility>
#include <vector>

namespace {

constexpr int kModes =
    FI_MR_LOCAL | FI_MR_VIRT_ADDR | FI_MR_ALLOCATED | FI_MR_PROV_KEY | FI_MR_ENDPOINT;
constexpr uint64_t kKeyMask = 0x5a5a0000;
constexpr int kScribble = 0xc7;
constexpr size_t kLeastReceives = 1024;
constexpr int kMostPollsBetweenEvents = 10'000;

std::string variable(const char* name) {
  const char* const value = std::getenv(name);  // NOLINT(concurrency-mt-unsafe)
  return value != nullptr ? value : "";
}

bool binds_regions() { return variable("STRICT_FABRIC_FREE_REGIONS").empty(); }

void require(bool holds, const char* rule) {
  if (holds) return;
  std::fprintf(stderr, "strict_fabric: %s\n", rule);
  std::abort();
}

// What the caller holds in place of the provider's region. Its descriptor points to itself.
struct Region {
  fid_mr outer;
  fid_mr* inner;
  const char* base;
  size_t size;
  uint64_t access;
  fid* endpoint;
  bool enabled;
};

struct Queue {
  fi_ops_cq* real;
  std::vector<fi_cq_data_entry> held;
  std::vector<std::function<ssize_t()>> delayed;
  std::vector<fi_cq_err_entry> failures = {};
};

struct Endpoint {
  fi_ops* base;
  fi_ops_msg* messages;
  fi_ops_rma* writes;
  fid_cq* queue;
  std::set<void*> contexts;
  fid* events = nullptr;
  int polls_since_events = 0;
};

struct State {
  std::recursive_mutex mutex;
  std::minstd_rand random{std::random_device()()};
  fi_ops_fabric* fabric = nullptr;
  fi_ops_domain* domain = nullptr;
  fi_ops_mr* memory = nullptr;
  fi_ops_eq* events = nullptr;
  std::set<void*> regions;
  std::map<fid_cq*, Queue> queues;
  std::map<fid*, Endpoint> endpoints;
  std::list<std::vector<char>> tables;
  uint64_t last_key = 0;
  uint64_t shuffled = 0;
  ~State() {
    if (shuffled != 0) std::fprintf(stderr, "strict_fabric: shuffled %lu times\n", shuffled);
  }
} state;  // NOLINT(bugprone-throwing-static-initialization): an abort is right here.

using Lock = std::lock_guard<std::recursive_mutex>;

bool one_in(unsigned count) { return state.random() % count == 0; }

// Points `table` at a copy that may be changed, and returns the original.
template <typename T>
T* take_over(T*& table) {
  const char* bytes = reinterpret_cast<const char*>(table);
  std::vector<char>& copy = state.tables.emplace_back(bytes, bytes + table->size);
  return std::exchange(table, reinterpret_cast<T*>(copy.data()));
}

template <typename Function>
Function real(const char* name) {
  return reinterpret_cast<Function>(dlsym(dlopen("libfabric.so.1", RTLD_NOW | RTLD_NOLOAD), name));
}

// The provider builds on other providers through the same calls, and must get the real ones.
thread_local int depth = 0;
struct Inside {
  Inside() { ++depth; }
  ~Inside() { --depth; }
};

void* checked_descriptor(fid_ep* endpoint, const void* data, size_t size, void* descriptor,
                         uint64_t access) {
  require(state.regions.count(descriptor) != 0, "a buffer has no valid descriptor");
  const Region& region = *static_cast<Region*>(descriptor);
  const char* first = static_cast<const char*>(data);
  require(first >= region.base && first + size <= region.base + region.size,
          "a buffer lies outside its region");
  require((region.access & access) != 0, "a region lacks the access that it is used for");
  require(region.enabled && (region.endpoint == nullptr || region.endpoint == &endpoint->fid),
          "a region is not this endpoint's");
  return fi_mr_desc(region.inner);
}

void claim(fid_ep* endpoint, void* context) {
  require(context != nullptr, "an operation has no context");
  require(state.endpoints.at(&endpoint->fid).contexts.insert(context).second,
          "a context is used again before its completion");
  std::memset(context, kScribble, sizeof(fi_context2));
}

ssize_t delay(fid_ep* endpoint, void* context, std::function<ssize_t()> post) {
  if (one_in(8)) return -FI_EAGAIN;
  claim(endpoint, context);
  static const std::string cut = variable("STRICT_FABRIC_CUT");
  if (!cut.empty() && access(cut.c_str(), F_OK) == 0) return 0;
  state.queues.at(state.endpoints.at(&endpoint->fid).queue).delayed.push_back(std::move(post));
  return 0;
}

ssize_t receive(fid_ep* endpoint, void* data, size_t size, void* descriptor, fi_addr_t peer,
                void* context) {
  const Lock lock(state.mutex);
  if (one_in(16)) return -FI_EAGAIN;
  void* inner = checked_descriptor(endpoint, data, size, descriptor, FI_RECV);
  const ssize_t result =
      state.endpoints.at(&endpoint->fid).messages->recv(endpoint, data, size, inner, peer, context);
  if (result == 0) claim(endpoint, context);
  return result;
}

ssize_t send(fid_ep* endpoint, const void* data, size_t size, void* descriptor, fi_addr_t peer,
             void* context) {
  const Lock lock(state.mutex);
  void* inner = checked_descriptor(endpoint, data, size, descriptor, FI_SEND);
  const auto call = state.endpoints.at(&endpoint->fid).messages->send;
  return delay(endpoint, context, [=] { return call(endpoint, data, size, inner, peer, context); });
}

// The provider beneath takes offsets. A key here also holds the page where its region starts.
ssize_t write(fid_ep* endpoint, const void* data, size_t size, void* descriptor, uint64_t write_id,
              fi_addr_t peer, uint64_t address, uint64_t key, void* context) {
  const Lock lock(state.mutex);
  void* inner = checked_descriptor(endpoint, data, size, descriptor, FI_WRITE);
  const uint64_t base = (key ^ kKeyMask) >> 16 << 12;
  require(address >= base && address - base < uint64_t{1} << 30, "a target is no virtual address");
  require(write_id >> 32 == 0, "completion data has more than four bytes");
  const auto call = state.endpoints.at(&endpoint->fid).writes->writedata;
  return delay(endpoint, context, [=] {
    return call(endpoint, data, size, inner, write_id, peer, address - base, key & 0xffff, context);
  });
}

void release(fid_cq* queue, void* context) {
  for (auto& [id, endpoint] : state.endpoints) {
    if (endpoint.queue != queue || endpoint.contexts.erase(context) == 0) continue;
    const char* bytes = static_cast<const char*>(context);
    require(std::count(bytes, bytes + sizeof(fi_context2), static_cast<char>(kScribble)) ==
                sizeof(fi_context2),
            "a context was changed before its completion");
  }
}

void stick_if_asked(const char* where) {
  if (variable("STRICT_FABRIC_STUCK") != where) return;
  std::fputs("strict_fabric: stuck\n", stderr);
  for (;;) pause();
}

ssize_t read(fid_cq* outer, void* entries, size_t room) {
  const Lock lock(state.mutex);
  const Inside inside;
  Queue& queue = state.queues.at(outer);
  for (auto& [id, endpoint] : state.endpoints) {
    if (endpoint.queue != outer) continue;
    require(++endpoint.polls_since_events < kMostPollsBetweenEvents, "an event queue is not read");
  }
  std::shuffle(queue.delayed.begin(), queue.delayed.end(), state.random);
  // The provider refuses a dead peer's posts for ever, and those must not hold the others up.
  for (size_t i = queue.delayed.size(); i-- != 0;) {
    if (one_in(4) || queue.delayed[i]() != 0) continue;
    queue.delayed.erase(queue.delayed.begin() + static_cast<ptrdiff_t>(i));
  }
  for (fi_cq_data_entry entry{};;) {
    const ssize_t result = queue.real->read(outer, &entry, 1);
    fi_cq_err_entry failure{};
    if (result == -FI_EAVAIL && queue.real->readerr(outer, &failure, 0) == 1) {
      if ((failure.flags & (FI_SEND | FI_WRITE)) == 0) queue.failures.push_back(failure);
      continue;
    }
    if (result != 1) break;
    if ((entry.flags & FI_REMOTE_WRITE) != 0) stick_if_asked("write");
    queue.held.push_back(entry);
  }
  if (!queue.failures.empty()) return -FI_EAVAIL;
  state.shuffled += queue.held.size() > 1;
  std::shuffle(queue.held.begin(), queue.held.end(), state.random);
  size_t count = 0;
  for (; count < room && !queue.held.empty() && !one_in(3); queue.held.pop_back()) {
    release(outer, queue.held.back().op_context);
    static_cast<fi_cq_data_entry*>(entries)[count++] = queue.held.back();
  }
  return count != 0 ? static_cast<ssize_t>(count) : -FI_EAGAIN;
}

ssize_t read_error(fid_cq* outer, fi_cq_err_entry* entry, uint64_t /*flags*/) {
  const Lock lock(state.mutex);
  std::vector<fi_cq_err_entry>& failures = state.queues.at(outer).failures;
  if (failures.empty()) return -FI_EAGAIN;
  *entry = failures.back();
  failures.pop_back();
  release(outer, entry->op_context);
  return 1;
}

int open_events(fid_fabric* fabric, fi_eq_attr* attributes, fid_eq** events, void* context) {
  const Lock lock(state.mutex);
  if (const int error = state.fabric->eq_open(fabric, attributes, events, context)) return error;
  state.events = take_over((*events)->ops);
  (*events)->ops->read = [](fid_eq* self, uint32_t* type, void* entry, size_t size,
                            uint64_t flags) {
    const Lock held(state.mutex);
    for (auto& [id, endpoint] : state.endpoints) {
      if (endpoint.events == &self->fid) endpoint.polls_since_events = 0;
    }
    return state.events->read(self, type, entry, size, flags);
  };
  return 0;
}

int open_queue(fid_domain* domain, fi_cq_attr* attributes, fid_cq** queue, void* context) {
  const Lock lock(state.mutex);
  const Inside inside;
  if (attributes->wait_obj != FI_WAIT_NONE) return -FI_ENOSYS;
  require(attributes->format == FI_CQ_FORMAT_DATA, "this shim knows only FI_CQ_FORMAT_DATA");
  if (const int error = state.domain->cq_open(domain, attributes, queue, context)) return error;
  state.queues[*queue] = {take_over((*queue)->ops), {}, {}};
  (*queue)->ops->read = read;
  (*queue)->ops->readerr = read_error;
  return 0;
}

// A copy without the demands that only this layer makes.
auto for_the_provider(const fi_info* info) {
  std::unique_ptr<fi_info, decltype(&fi_freeinfo)> copy(
      real<decltype(&fi_dupinfo)>("fi_dupinfo")(info), real<decltype(&fi_freeinfo)>("fi_freeinfo"));
  copy->mode = 0;
  copy->domain_attr->mr_mode = 0;
  return copy;
}

int open_endpoint(fid_domain* domain, fi_info* info, fid_ep** opened, void* context) {
  const Lock lock(state.mutex);
  const Inside inside;
  require(info->rx_attr->size >= kLeastReceives, "a receive queue is too short for many peers");
  const int error = state.domain->endpoint(domain, for_the_provider(info).get(), opened, context);
  if (error != 0) return error;
  fid_ep& endpoint = **opened;
  state.endpoints[&endpoint.fid] = {
      take_over(endpoint.fid.ops), take_over(endpoint.msg), take_over(endpoint.rma), nullptr, {}};
  endpoint.msg->recv = receive;
  endpoint.msg->send = send;
  endpoint.rma->writedata = write;
  endpoint.fid.ops->bind = [](fid* self, fid* other, uint64_t flags) {
    const Lock held(state.mutex);
    Endpoint& known = state.endpoints.at(self);
    if (other->fclass == FI_CLASS_CQ) known.queue = reinterpret_cast<fid_cq*>(other);
    if (other->fclass == FI_CLASS_EQ) known.events = other;
    return known.base->bind(self, other, flags);
  };
  endpoint.fid.ops->control = [](fid* self, int command, void* argument) {
    const Lock held(state.mutex);
    const Inside below;
    require(command != FI_ENABLE || state.endpoints.at(self).events != nullptr,
            "an endpoint has no event queue, so a lost peer would abort the process");
    return state.endpoints.at(self).base->control(self, command, argument);
  };
  endpoint.fid.ops->close = [](fid* self) {
    stick_if_asked("close");
    const Lock held(state.mutex);
    return state.endpoints.extract(self).mapped().base->close(self);
  };
  return 0;
}

void enable(Region& region) {
  region.enabled = true;
  region.outer.key =
      (reinterpret_cast<uint64_t>(region.base) >> 12 << 16 | fi_mr_key(region.inner)) ^ kKeyMask;
}

int register_memory(fid* domain, const void* data, size_t size, uint64_t access, uint64_t offset,
                    uint64_t /*ignored_key*/, uint64_t flags, fid_mr** made, void* context) {
  static fi_ops operations = [] {
    fi_ops table{};
    table.size = sizeof table;
    table.bind = [](fid* self, fid* endpoint, uint64_t /*flags*/) {
      reinterpret_cast<Region*>(self)->endpoint = endpoint;
      return 0;
    };
    table.control = [](fid* self, int command, void* /*argument*/) {
      Region& region = *reinterpret_cast<Region*>(self);
      require(command == FI_ENABLE && region.endpoint != nullptr, "a region is enabled unbound");
      enable(region);
      return 0;
    };
    table.close = [](fid* self) {
      const Lock lock(state.mutex);
      const std::unique_ptr<Region> region(reinterpret_cast<Region*>(self));
      state.regions.erase(self);
      return fi_close(&region->inner->fid);
    };
    return table;
  }();
  const Lock lock(state.mutex);
  require(reinterpret_cast<uint64_t>(data) % 4096 == 0 && size % 4096 == 0,
          "a region shares a page, which a forked child would lose");
  fid_mr* inner = nullptr;
  const uint64_t key = ++state.last_key & 0xffff;
  if (const int error =
          state.memory->reg(domain, data, size, access, offset, key, flags, &inner, context)) {
    return error;
  }
  auto* region = new Region{{{FI_CLASS_MR, context, &operations}, nullptr, FI_KEY_NOTAVAIL},
                            inner,
                            static_cast<const char*>(data),
                            size,
                            access,
                            nullptr,
                            false};
  region->outer.mem_desc = region;
  if (!binds_regions()) enable(*region);
  state.regions.insert(region);
  *made = &region->outer;
  return 0;
}

int open_domain(fid_fabric* fabric, fi_info* info, fid_domain** domain, void* context) {
  const Lock lock(state.mutex);
  const Inside inside;
  const int error = state.fabric->domain(fabric, for_the_provider(info).get(), domain, context);
  if (error != 0) return error;
  state.domain = take_over((*domain)->ops);
  state.memory = take_over((*domain)->mr);
  (*domain)->ops->cq_open = open_queue;
  (*domain)->ops->endpoint = open_endpoint;
  (*domain)->mr->reg = register_memory;
  return 0;
}

}  // namespace

int fi_getinfo(uint32_t version, const char* node, const char* service, uint64_t flags,
               const fi_info* hints, fi_info** info) {
  const auto call = real<decltype(&fi_getinfo)>("fi_getinfo");
  if (depth != 0) return call(version, node, service, flags, hints, info);
  const Inside inside;
  require(variable("FI_EFA_USE_HUGE_PAGE") == "0", "huge pages can make a fork fail");
  require(variable("FI_EFA_ENABLE_SHM_TRANSFER") == "0", "a host's traffic goes around the card");
  if ((hints->domain_attr->mr_mode & kModes) != kModes || (hints->mode & FI_CONTEXT2) == 0 ||
      hints->domain_attr->data_progress == FI_PROGRESS_AUTO) {
    return -FI_ENODATA;
  }
  const int error = call(version, node, service, flags, for_the_provider(hints).get(), info);
  for (fi_info* each = error == 0 ? *info : nullptr; each != nullptr; each = each->next) {
    each->mode = FI_CONTEXT2;
    each->domain_attr->mr_mode = binds_regions() ? kModes : kModes & ~FI_MR_ENDPOINT;
  }
  return error;
}

int fi_fabric(fi_fabric_attr* attributes, fid_fabric** fabric, void* context) {
  const auto call = real<decltype(&fi_fabric)>("fi_fabric");
  if (depth != 0) return call(attributes, fabric, context);
  const Lock lock(state.mutex);
  const Inside inside;
  if (const int error = call(attributes, fabric, context)) return error;
  state.fabric = take_over((*fabric)->ops);
  (*fabric)->ops->domain = open_domain;
  (*fabric)->ops->eq_open = open_events;
  return 0;
}
