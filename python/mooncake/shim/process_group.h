// What torch.distributed gets as a group. The operations are all in its one Backend.
#pragma once

#include "backend.h"

namespace mooncake {

class ProcessGroup : public c10d::ProcessGroup {
 public:
  ProcessGroup(c10::intrusive_ptr<c10d::Store> store, const c10::intrusive_ptr<Backend>& backend)
      : c10d::ProcessGroup(std::move(store), backend->getRank(), backend->getSize()),
        backend_(*backend) {
    setDefaultBackend(CUSTOM);
    setBackend(backend->on_gpu() ? at::kCUDA : at::kCPU, CUSTOM, backend);
    // Tensors on the other device reach the backend too, whose refusal tells the peers.
    deviceTypeToBackend_[backend->on_gpu() ? at::kCPU : at::kCUDA] = backend;
  }

  const std::string getBackendName() const override {
    return getDefaultBackend()->getBackendName();
  }

  int getSize() const override { return backend_.group().size(); }

  uint64_t getSequenceNumberForGroup() override {
    return getDefaultBackend()->getSequenceNumberForGroup();
  }

#ifndef C10D_BACKEND_HAS_HOOKS
  // The dispatcher is a fifth of a small call's time. Where PyTorch runs no hooks in it, a call
  // that nothing else would intercept or observe goes straight to the backend.
  WorkPtr allreduce(Tensors& tensors, const c10d::AllreduceOptions& options) override {
    if (tensors.size() == 1 && IsUnobserved(tensors[0]))
      return backend_.allreduce(tensors, options);
    return c10d::ProcessGroup::allreduce(tensors, options);
  }
#endif

  // PyTorch picks the backend by allocating a tensor, which would make a context on GPU 0.
  WorkPtr barrier(const c10d::BarrierOptions& options) override {
    c10d::BarrierOptions on_host = options;
    on_host.device = at::kCPU;
    return c10d::ProcessGroup::barrier(on_host);
  }

 private:
  static bool IsUnobserved(const at::Tensor& tensor) {
    using Key = c10::DispatchKey;
    constexpr c10::DispatchKeySet kPlain{
        Key::CPU,         Key::CUDA,         Key::AutogradCPU,     Key::AutogradCUDA,
        Key::AutocastCPU, Key::AutocastCUDA, Key::ADInplaceOrView, Key::BackendSelect};
    const auto keys = tensor.key_set() | c10::impl::tls_local_dispatch_key_set().included_;
    return kPlain.isSupersetOf(keys) && !tensor.requires_grad() && !at::hasCallbacks() &&
           !c10d::allow_inflight_collective_as_graph_input();
  }

  // The base class owns it.
  Backend& backend_;
};

// Returns null for a group of another backend.
inline Backend* OwnBackend(c10d::ProcessGroup& group) {
  if (!group.hasBackends() || group.getBackendType() != c10d::ProcessGroup::CUSTOM) return nullptr;
  return dynamic_cast<Backend*>(group.getDefaultBackend().get());
}

inline void BindProcessGroup(py::module_& module) {
  py::class_<Node, std::shared_ptr<Node>>(module, "Node")
      .def(py::init<int64_t, c10::intrusive_ptr<c10d::Store>>());
  py::class_<mooncake_options>(module, "Options")
      .def(py::init<>())
      .def(py::init([](int64_t capacity, bool extension, bool deactivates, bool syncs) {
        return mooncake_options{true, capacity, extension, deactivates, syncs};
      }));
  module.def(
      "new_process_group",
      [](const std::shared_ptr<Node>& node, bool owns_node, const std::string& backend, bool on_gpu,
         const std::string& name, const std::vector<int64_t>& ranks, int rank,
         const c10::intrusive_ptr<c10d::Store>& store, milliseconds timeout,
         const mooncake_options& options,
         const std::optional<at::Tensor>& mask) -> c10::intrusive_ptr<c10d::ProcessGroup> {
        if (mask) CheckDense(*mask);
        GroupSettings settings{backend,
                               on_gpu,
                               rank,
                               static_cast<int>(ranks.size()),
                               timeout,
                               Group::Open(*node, name, ranks, timeout, options),
                               owns_node ? node : nullptr};
        if (mask) settings.group->Mask([&] { return *mask; });
        return c10::make_intrusive<ProcessGroup>(store,
                                                 c10::make_intrusive<Backend>(std::move(settings)));
      },
      py::kw_only(), py::arg("node"), py::arg("owns_node"), py::arg("backend"), py::arg("on_gpu"),
      py::arg("name"), py::arg("ranks"), py::arg("rank"), py::arg("store"), py::arg("timeout"),
      py::arg("options"), py::arg("mask"));
}

}  // namespace mooncake
