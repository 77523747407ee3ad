// Reads named attributes of Python objects, quickly enough for every call of an operation.
#pragma once

#include <pybind11/pybind11.h>

#include <string>

namespace bps {

// One attribute's name and its C++ type. Make it a static local, and use it only with the GIL:
//
//   static const Attribute<int64_t> priority("priority");
//   request.priority = priority.of(call);
//
// pybind11's own `call.attr("priority")` would build and hash a new string each time.
template <typename T>
class Attribute {
 public:
  explicit Attribute(const char* name) : name_(PyUnicode_InternFromString(name)) {
    if (!name_) throw pybind11::error_already_set();
  }

  // Raises TypeError if the value does not convert to T, as for an argument of a bound function.
  T of(pybind11::handle owner) const {
    try {
      return pybind11::getattr(owner, name_).template cast<T>();
    } catch (const pybind11::cast_error&) {
      throw pybind11::type_error(name_.cast<std::string>() + " has the wrong type or range.");
    }
  }

 private:
  pybind11::handle name_;  // Never released, because a static outlives the interpreter.
};

}  // namespace bps
