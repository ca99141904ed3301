// The lives of Go's nodes and groups.
#pragma once

#include <memory>
#include <torch/csrc/distributed/c10d/Store.hpp>
#include <vector>

#include "resident.h"

namespace mooncake {

class Node {
 public:
  explicit Node(int64_t rank) {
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

 private:
  Handle handle_;
  std::atomic<bool> closed_ = false;
};

// PyTorch's store, as Go calls it.
class StoreAdapter {
 public:
  explicit StoreAdapter(c10d::Store& store) : store_(store) {}
  mooncake_store Describe() { return {this, Set, Peek}; }

 private:
  template <typename Use>
  static bool With(void* self, const Use& use) {
    try {
      use(*static_cast<StoreAdapter*>(self));
      return true;
    } catch (const std::exception&) {
      callback_error = std::current_exception();
      return false;
    }
  }

  static bool Set(void* self, char* key, void* value, int64_t bytes) {
    const auto* first = static_cast<uint8_t*>(value);
    return With(self,
                [&](StoreAdapter& s) { s.store_.set(key, std::vector(first, first + bytes)); });
  }

  static bool Peek(void* self, char* key, void** value, int64_t* bytes) {
    return With(self, [&](StoreAdapter& s) {
      if (!s.store_.check({key})) return;
      s.value_ = s.store_.get_to_str(key);
      *value = s.value_.data();
      *bytes = std::ssize(s.value_);
    });
  }

  c10d::Store& store_;
  std::string value_;
};

class Group {
 public:
  static std::shared_ptr<Group> Open(const Node& node, std::string name, std::vector<int64_t> ranks,
                                     c10d::Store& store, milliseconds timeout) {
    WaitingEntry entry;
    StoreAdapter adapter(store);
    mooncake_group_config config{name.data(), ranks.data(), std::ssize(ranks), timeout.count(),
                                 adapter.Describe()};
    auto group = std::make_shared<Group>();
    group->resident_ = Resident::Make(mooncake_group_shutdown, mooncake_group_shutdown,
                                      [&](mooncake_handle* opened) {
                                        return mooncake_group_open(node.handle(), &config, opened);
                                      });
    return group;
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

 private:
  std::shared_ptr<Resident> resident_;
};

}  // namespace mooncake
