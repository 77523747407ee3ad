// Wraps a van, so that its links outlive their connections. The van's thread owns it.
//
// Each end counts the messages that it has received, and keeps those that it has sent until the
// other end acknowledges them. When a connection breaks, the end that made it dials again. Both
// then say their counts, and send the rest again. So no message is lost, and none arrives twice.
//
// The other end *knocks* meanwhile: it dials the first end's address, and tells it of the break.
// That end may not have noticed, or it may have died.
//
// A link ends, and its receiver hears of that, in these cases:
//
// - A dial is refused, so the other process has ended. After a silence that does not count, since a
//   firewall that has begun to reject packets looks the same.
// - The other end does not know the link, because it has closed it.
// - Its first dials fail twice for one reason that is not the network's, such as another key.
// - It has not healed within the timeout and kHealingSeconds. A van that does not listen cannot
//   answer a knock. So if it has hung up in good order, it has only a second to come back.
#pragma once

#include <functional>

#include "transports/van.h"

namespace bps {

using VanMaker = std::function<std::unique_ptr<Van>(const VanContext&)>;

// An end acknowledges once it has received `ack_after_bytes`. A smaller payload may therefore be
// kept for long, and is copied if its owner waits for its memory.
std::unique_ptr<Van> make_healing(const VanMaker& make, const VanContext& context,
                                  size_t ack_after_bytes);

}  // namespace bps
