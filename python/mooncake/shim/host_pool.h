// Host tensors on recycled memory. malloc maps large blocks anew each time, and the page faults
// would take longer than a dispatch does.
#pragma once

#include <ATen/ATen.h>
#include <c10/core/CPUAllocator.h>

#include <algorithm>
#include <memory>
#include <mutex>
#include <vector>

#include "runtime.h"

namespace mooncake {

class HostPool : public std::enable_shared_from_this<HostPool> {
 public:
  at::Tensor Empty(at::IntArrayRef sizes, at::ScalarType dtype) {
    const size_t bytes = c10::multiply_integers(sizes) * c10::elementSize(dtype);
    if (bytes < kLeastBytes) return at::empty(sizes, dtype);
    const std::shared_ptr<Block> block = Take(bytes);
    const auto give_back = [block, weak = weak_from_this()](void*) {
      if (const auto pool = weak.lock(); pool && !forked) pool->Keep(block);
    };
    return at::from_blob(block->memory.get(), sizes, give_back, at::TensorOptions(dtype));
  }

 private:
  // Where glibc begins to map.
  static constexpr size_t kLeastBytes = 128 << 10;
  // The large outputs of two dispatches and their combines.
  static constexpr size_t kMostSpares = 10;

  struct Block {
    size_t bytes;
    c10::DataPtr memory;
  };

  std::shared_ptr<Block> Take(size_t bytes) {
    std::lock_guard lock(mutex_);
    const auto found = std::ranges::find(spares_, bytes, &Block::bytes);
    if (found == spares_.end()) {
      return std::make_shared<Block>(Block{bytes, c10::GetCPUAllocator()->allocate(bytes)});
    }
    const std::shared_ptr<Block> block = *found;
    spares_.erase(found);
    return block;
  }

  void Keep(const std::shared_ptr<Block>& block) {
    std::lock_guard lock(mutex_);
    if (spares_.size() == kMostSpares) spares_.pop_back();
    spares_.insert(spares_.begin(), block);
  }

  std::mutex mutex_;
  // The most recently used comes first.
  std::vector<std::shared_ptr<Block>> spares_;
};

}  // namespace mooncake
