// The lives of Go's nodes and groups.
#pragma once

#include <memory>
#include <mutex>
#include <vector>

#include "resident.h"
#include "store.h"
#include "tensors.h"

namespace mooncake {

class Node {
 public:
  Node(int64_t rank, c10::intrusive_ptr<c10d::Store> store)
      : store_(std::make_shared<StoreAdapter>(std::move(store))) {
    Entry entry;
    Check(mooncake_node_open(rank, handle_.target()));
  }
  ~Node() { Close(); }

  void Close() {
    if (forked || closed_.exchange(true)) return;
    WithoutGil released;
    mooncake_node_close(handle_);
  }

  mooncake_handle handle() const { return handle_; }
  const std::shared_ptr<StoreAdapter>& store() const { return store_; }

 private:
  const std::shared_ptr<StoreAdapter> store_;
  Handle handle_;
  std::atomic<bool> closed_ = false;
};

inline mooncake_ranks RanksOf(std::vector<int64_t>& ranks) {
  return {ranks.data(), std::ssize(ranks)};
}

class Group {
 public:
  static std::shared_ptr<Group> Open(const Node& node, std::string name, std::vector<int64_t> ranks,
                                     milliseconds timeout, const mooncake_options& options = {}) {
    WaitingEntry entry;
    mooncake_group_config config{name.data(), RanksOf(ranks), timeout.count(),
                                 node.store()->Describe(), options};
    auto group = std::make_shared<Group>();
    group->store_ = node.store();
    group->resident_ = Resident::Make(mooncake_group_shutdown, mooncake_group_shutdown,
                                      [&](mooncake_handle* opened) {
                                        return mooncake_group_open(node.handle(), &config, opened);
                                      });
    group->silent_ = config.silent;
    group->size();
    return group;
  }

  // A forked child, such as a DataLoader worker, gets what its parent last saw.
  int size() { return forked ? last_size_.load() : last_size_ = mooncake_group_size(handle()); }

  // Returns the tensor that Go keeps the mask in. If there is none yet, that is what make returns.
  template <typename Make>
  at::Tensor Mask(const Make& make) {
    WaitingEntry entry;
    std::lock_guard lock(mask_mutex_);
    if (mask_.defined()) return mask_;
    const at::Tensor mask = make();
    // The kernel that filled the tensor may not have run yet.
    if (mask.is_cuda()) Await(Cuda().getStream(mask.device()));
    mask_ = mask;
    Check(mooncake_group_mirror(handle(), ViewOf(mask, /*written=*/true)));
    return mask;
  }

  void Abort() {
    Entry entry;
    mooncake_group_abort(handle());
  }

  void Shutdown() {
    // The group is the parent's.
    if (forked) return;
    // The interrupted call is below on this stack, and could not be waited for.
    if (in_signal_handler) return Abort();
    Entry entry;
    Check(mooncake_group_shutdown(handle(), MOONCAKE_GROUP_TIMEOUT));
  }

  mooncake_handle handle() const { return *resident_; }
  bool silent() const { return silent_; }

 private:
  // Go uses these until the resident has ended.
  std::shared_ptr<StoreAdapter> store_;
  std::mutex mask_mutex_;
  at::Tensor mask_;

  std::shared_ptr<Resident> resident_;
  bool silent_ = false;
  std::atomic<int> last_size_ = 0;
};

}  // namespace mooncake
