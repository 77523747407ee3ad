#include "ps_core/binding/pending.h"

#include <pybind11/stl.h>

#include "ps_core/binding/waiting.h"
#include "ps_core/coding/result_memory.h"
#include "ps_core/kernels/sum.h"

namespace py = pybind11;

namespace bps {

Pending::~Pending() {
  if (operation_->done) return;
  // An I/O thread may still write to the tensors, so they must be leaked.
  for (py::object& owner : owners_) owner.release();
}

// Returns whether the operation has ended. `would_yield` tells the node that this caller can
// withdraw the operation to end a deadlock.
template <typename GiveUp>
bool Pending::wait_unless(GiveUp give_up, bool would_yield) {
  if (operation_->done) return true;
  wait_interruptibly([&](std::chrono::milliseconds slice) {
    return node_->wait_done(*operation_, slice, would_yield) || give_up();
  });
  return operation_->done;
}

void Pending::wait() {
  wait_unless([] { return false; }, false);
  release_memory();
  if (operation_->failure) throw Failure(*operation_->failure);
}

bool Pending::wait_unless_deadlocked() {
  return wait_unless([this] { return operation_->deadlocked.exchange(false); }, true);
}

bool Pending::withdraw() {
  node_->withdraw(operation_);
  wait_unless([] { return false; }, true);
  if (operation_->withdrawn) release_memory();
  return operation_->withdrawn;
}

std::optional<ResultMemory> Pending::take_memory() {
  if (!operation_->done || operation_->own_output == nullptr) return std::nullopt;
  return ResultMemory{std::move(operation_->own_output), operation_->output_bytes};
}

std::pair<ResultMemory, ResultMemory> Pending::take_rows() {
  const Operation& operation = *operation_;
  if (!operation.done || operation.table == nullptr)
    throw Failure(Cause::kUsage, "It has no rows.");
  const auto allocate = [count = operation.table->count()](size_t each) {
    return ResultMemory{take_result_memory(count * each), count * each};
  };
  const ResultMemory ids = allocate(sizeof(int64_t));
  const ResultMemory values = allocate(operation.signature.row_bytes());
  operation.table->write_by_id(reinterpret_cast<int64_t*>(ids.data.get()), values.data.get());
  if (operation.postscale != 1) {
    scale(operation.stored, values.data.get(), values.data.get(), values.size, operation.postscale);
  }
  return {ids, values};
}

size_t Pending::elements_if_compressed(size_t bytes) const {
  const ChunkSpec& spec = operation_->spec;
  return spec.service == Service::kCompress ? bytes / size_of(spec.dtype) : 0;
}

void bind_pending(py::module_& module) {
  py::class_<ResultMemory>(module, "ResultMemory", py::buffer_protocol())
      .def_buffer([](const ResultMemory& memory) {
        return py::buffer_info(reinterpret_cast<uint8_t*>(memory.data.get()),
                               static_cast<py::ssize_t>(memory.size));
      });
  py::class_<Pending>(module, "Pending")
      .def("poll", &Pending::poll)
      .def("wait", &Pending::wait)
      .def("release_memory", &Pending::release_memory)
      .def("wait_unless_deadlocked", &Pending::wait_unless_deadlocked)
      .def("withdraw", &Pending::withdraw)
      .def("supply", &Pending::supply)
      .def("stall_only_if_awaited", &Pending::stall_only_if_awaited)
      .def("extend_stall_limit", &Pending::extend_stall_limit)
      .def("mark_needed", &Pending::mark_needed)
      .def("follow", &Pending::follow)
      .def("take_memory", &Pending::take_memory)
      .def("take_rows", &Pending::take_rows)
      .def_property_readonly("has_failed", &Pending::has_failed)
      .def_property_readonly("compressed_elements", &Pending::compressed_elements)
      .def_property_readonly("partition_elements", &Pending::partition_elements)
      .def_property_readonly("result_bytes", &Pending::result_bytes)
      .def_property_readonly("received", &Pending::received);
}

}  // namespace bps
