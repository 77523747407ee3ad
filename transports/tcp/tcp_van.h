// The TCP van. Its addresses are "IP:PORT", with a numeric IPv4 or IPv6 address.
#pragma once

#include "transports/van.h"

namespace bps {

std::unique_ptr<Van> make_tcp_van(const VanContext& context);

// The IP address from which this host would connect to `where`.
std::string source_address_for(const std::string& where);

}  // namespace bps
