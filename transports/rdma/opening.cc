#include "transports/rdma/opening.h"

#include <atomic>
#include <system_error>

#include "transports/log.h"
#include "transports/rdma/devices.h"
#include "transports/rdma/loader.h"
#include "transports/rdma/port_choice.h"

namespace bps::rdma {
namespace {

// A host's first process says it once for all of its vans.
void tell_of_unused_ports(const std::string& driver, const DeviceOptions& options,
                          const std::vector<std::string>& unfit,
                          const std::vector<std::string>& slow) {
  static std::atomic<bool> has_told{false};
  if (options.process != 0 || has_told.exchange(true)) return;
  const std::string opening = "The " + driver + " van leaves out ";
  if (!unfit.empty()) log(Level::kInfo, opening + "these ports: " + joined(unfit) + ".");
  if (slow.empty()) return;
  log(Level::kWarning, opening + "the slower ports: " + joined(slow) +
                           ". To choose for yourself, name the ports in BYTEPS_RDMA_DEVICES.");
}

std::vector<Offer> own_ports(const std::string& driver, const Request& request) {
  Offers offers;
  load_driver(driver)(request, offers);
  std::vector<std::string> slow;
  if (!DeviceFilter(request.options.devices).names_ports()) slow = remove_slow_ports(offers.usable);
  tell_of_unused_ports(driver, request.options, offers.left_out, slow);
  return deal_ports(std::move(offers.usable), request.options);
}

// Locked memory counts once for each port, so fewer ports may fit where all do not.
std::unique_ptr<Hub> open_what_fits(const std::vector<Offer>& ports, Pool& pool, size_t memory) {
  std::string refusal;
  for (size_t count = ports.size();; count /= 2) {
    try {
      Rails rails;
      for (size_t i = 0; i < count; ++i) {
        rails.push_back(ports[i].open());
        rails.back()->info = ports[i].info;
      }
      auto hub = std::make_unique<Hub>(std::move(rails), pool, memory);
      if (!refusal.empty()) {
        log(Level::kWarning, "The RDMA van goes on with only " + std::to_string(count) +
                                 " of its ports, since " + refusal);
      }
      return hub;
    } catch (const std::system_error& error) {
      if (count == 1) throw;
      refusal = explain(error);
    }
  }
}

}  // namespace

std::unique_ptr<Hub> open_hub(const std::string& driver, const Request& request, Pool& pool) {
  const DeviceOptions& options = request.options;
  std::unique_ptr<Hub> hub;
  try {
    hub = open_what_fits(own_ports(driver, request), pool, options.memory_bytes);
  } catch (const std::runtime_error& error) {
    throw VanError("DMLC_ENABLE_RDMA asks for the " + driver + " van, but " + explain(error));
  }
  std::vector<std::string> names;
  for (const auto& rail : hub->rails()) {
    names.push_back(rail->info.name + " (" + rail->info.detail + ")");
  }
  log(Level::kInfo, "The " + driver + " van uses " + joined(names) + ".");
  return hub;
}

}  // namespace bps::rdma
