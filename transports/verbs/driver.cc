// The verbs driver's entry point, which lists the host's ports and offers the chosen ones.
#include <cmath>

#include "transports/verbs/rail.h"

namespace bps::verbs {
namespace {

constexpr uint32_t kAmazon = 0x1d0f;

Port::Type type_of(const ibv_device& device, uint32_t vendor, uint8_t link_layer) {
  if (vendor == kAmazon || std::string(device.name).rfind("efa_", 0) == 0) return Port::Type::kEfa;
  if (device.transport_type == IBV_TRANSPORT_IWARP) return Port::Type::kIwarp;
  return link_layer == IBV_LINK_LAYER_ETHERNET ? Port::Type::kRoce : Port::Type::kInfiniBand;
}

std::string fault_of(const ibv_port_attr& port) {
  if (port.state == IBV_PORT_INIT || port.state == IBV_PORT_ARMED) return "still initialising";
  if (port.state != IBV_PORT_ACTIVE) return "down";
  return port.max_msg_sz < kMaxPayload ? "limited to messages that are too small" : "";
}

// The table has holes, also where an entry belongs to another network namespace.
std::vector<Gid> gids_of(ibv_context* context, uint8_t number, int table_size) {
  std::vector<Gid> gids;
  for (int index = 0; index < table_size; ++index) {
    ibv_gid_entry entry{};
    if (ibv_query_gid_ex(context, number, static_cast<uint32_t>(index), &entry, 0) != 0) continue;
    Gid& gid = gids.emplace_back(Gid{index, {}, entry.gid_type == IBV_GID_TYPE_ROCE_V2});
    std::memcpy(gid.value.bytes.data(), entry.gid.raw, gid.value.bytes.size());
  }
  return gids;
}

void list_ports(ibv_device* device, std::vector<Port>& ports) {
  const Owned<ibv_context, ibv_close_device> context(ibv_open_device(device));
  ibv_device_attr limits{};
  if (context == nullptr || ibv_query_device(context.get(), &limits) != 0) {
    const std::string cause = std::generic_category().message(errno);
    ports.push_back(
        {device->name,
         1,
         type_of(*device, 0, IBV_LINK_LAYER_ETHERNET),
         "not accessible (/dev/infiniband/" + std::string(device->dev_name) + ": " + cause + ")",
         {}});
    return;
  }
  for (unsigned i = 1; i <= limits.phys_port_cnt; ++i) {
    const auto number = static_cast<uint8_t>(i);
    ibv_port_attr port{};
    if (ibv_query_port(context.get(), number, &port) != 0) continue;
    ports.push_back({device->name, number, type_of(*device, limits.vendor_id, port.link_layer),
                     fault_of(port), gids_of(context.get(), number, port.gid_tbl_len),
                     gbit_per_second(port.active_width, port.active_speed)});
  }
}

// The 8 attempts at a packet take timeout / 4 at most, since a card may take twice as long as it is
// told. The exponent stays within 14 to 20: above that a lost packet costs too much, and below it a
// congested network passes for a dead one.
uint8_t ack_timeout_for(double seconds) {
  return static_cast<uint8_t>(std::clamp(std::log2(seconds / 4 / 8 / 4.096e-6), 14.0, 20.0));
}

rdma::RailInfo describe(const ibv_device& device, const Choice& choice) {
  rdma::RailInfo info;
  info.name = choice.port.name();
  info.kind = choice.kind();
  info.network = choice.network();
  info.detail =
      info.kind + ", GID " + std::to_string(choice.gid.index) + ", " + choice.gid.value.text();
  info.advice =
      "Check that the two ports reach each other, as with ib_write_bw, and leave out those that "
      "cannot with BYTEPS_RDMA_DEVICES. If each port reaches only its namesakes, set "
      "BYTEPS_RDMA_SEPARATE_RAILS=1";
  info.numa_node = rdma::numa_node_of(std::string(device.ibdev_path) + "/device");
  info.gbit_per_second = choice.port.gbit_per_second;
  info.stops_with_path = true;
  return info;
}

}  // namespace

Device::Device(ibv_device* device, Choice chosen, const rdma::Request& request)
    : choice(std::move(chosen)),
      name(choice.port.name()),
      context(check(ibv_open_device(device), "open " + name)),
      domain(check(ibv_alloc_pd(context.get()), "create a protection domain on " + name)),
      options(request.options),
      ack_timeout(ack_timeout_for(request.timeout_seconds)) {
  check(ibv_query_device(context.get(), &limits), "query " + name);
  check(ibv_query_port(context.get(), choice.port.number, &port), "query " + name);
  if (options.partition_index != 0 && options.partition_index >= port.pkey_tbl_len) {
    throw std::runtime_error("BYTEPS_RDMA_PKEY_INDEX is " +
                             std::to_string(options.partition_index) + ", and " + name +
                             " has no partition key with that index.");
  }
}

}  // namespace bps::verbs

void bps_offer_rails(const bps::rdma::Request& request, bps::rdma::Offers& offers) {
  using namespace bps::verbs;
  // ibv_fork_init() fails if another library has registered memory already. That does little harm.
  // No child inherits our registered pages in any case, and the call only adds the driver's queues.
  if (ibv_is_fork_initialized() == IBV_FORK_DISABLED) ibv_fork_init();
  int count = 0;
  const std::shared_ptr<ibv_device*> list =
      Owned<ibv_device*, ibv_free_device_list>(ibv_get_device_list(&count));
  std::vector<ibv_device*> devices(list.get(), list.get() + (list != nullptr ? count : 0));
  std::sort(devices.begin(), devices.end(), [](const ibv_device* a, const ibv_device* b) {
    return strverscmp(a->name, b->name) < 0;
  });
  std::vector<Port> ports;
  for (ibv_device* device : devices) list_ports(device, ports);
  for (const Choice& choice : choose_ports(ports, request, offers.left_out)) {
    for (ibv_device* device : devices) {
      if (choice.port.device != device->name) continue;
      const std::shared_ptr<ibv_device> listed(list, device);
      offers.usable.push_back({describe(*device, choice), [=] {
                                 return std::make_unique<Rail>(
                                     std::make_shared<Device>(listed.get(), choice, request));
                               }});
    }
  }
}
