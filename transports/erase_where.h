// Stands in for C++20's std::erase_if on a vector.
#pragma once

#include <algorithm>
#include <vector>

namespace bps {

// Calls `predicate` once for each item, and keeps the order of those that stay.
template <typename T, typename Predicate>
void erase_where(std::vector<T>& items, Predicate predicate) {
  items.erase(std::remove_if(items.begin(), items.end(), predicate), items.end());
}

}  // namespace bps
