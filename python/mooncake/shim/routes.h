// Lets tensors through to our groups that PyTorch's dispatcher would handle by itself:
// - It replaces a view such as x.conj() with a copy, in which a result would be lost.
// - It rejects a layout such as sparse on this rank alone, which would strand the peers.
// Other backends keep what the dispatcher did before.
#pragma once

#include <ATen/core/dispatch/Dispatcher.h>

#include "process_group.h"

namespace mooncake {

class Route : public c10::OperatorKernel {
 public:
  Route(const c10::OperatorHandle& op, c10::DispatchKey key, int group_argument)
      : key_(key), group_from_end_(op.schema().arguments().size() - group_argument) {
    if (op.hasComputedKernelForDispatchKey(key)) usual_ = op.getComputedKernelForDispatchKey(key);
  }

  void operator()(const c10::OperatorHandle& op, c10::DispatchKeySet keys, c10::Stack* stack) {
    const auto group = stack->end()[-group_from_end_].toCustomClass<c10d::ProcessGroup>();
    if (dynamic_cast<ProcessGroup*>(group.get())) {
      // The kernel for either device leads to the group's one backend.
      op.redispatchBoxed(c10::DispatchKeySet(c10::DispatchKey::CPU), stack);
      return;
    }
    TORCH_CHECK_NOT_IMPLEMENTED(usual_, "Could not run '", op.operator_name(),
                                "' with arguments from the '", key_, "' backend.");
    usual_->callBoxed(op, keys, stack);
  }

 private:
  c10::DispatchKey key_;
  std::ptrdiff_t group_from_end_;
  std::optional<c10::SafeKernelFunction> usual_;
};

inline void AddRoutes() {
  using Key = c10::DispatchKey;
  auto& dispatcher = c10::Dispatcher::singleton();
  static auto& registrations = *new std::vector<c10::RegistrationHandleRAII>;
  for (const c10::OperatorName& name : dispatcher.getAllOpNames()) {
    const auto op = name.getNamespace() == "c10d" ? dispatcher.findSchema(name) : std::nullopt;
    const auto group = op ? op->schema().argumentIndexWithName("process_group") : std::nullopt;
    if (!group) continue;
    for (const auto key :
         {Key::Conjugate, Key::Negative, Key::SparseCPU, Key::SparseCUDA, Key::SparseCsrCPU,
          Key::SparseCsrCUDA, Key::QuantizedCPU, Key::QuantizedCUDA, Key::NestedTensorCPU,
          Key::NestedTensorCUDA, Key::AutogradNestedTensor, Key::MkldnnCPU}) {
      if (op->hasKernelForDispatchKey(key)) continue;
      auto kernel =
          c10::KernelFunction::makeFromBoxedFunctor(std::make_unique<Route>(*op, key, *group));
      registrations.push_back(
          dispatcher.registerImpl(name, key, std::move(kernel), std::nullopt, nullptr, "mooncake"));
    }
  }
}

}  // namespace mooncake
