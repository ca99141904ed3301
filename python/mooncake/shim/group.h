// The lives of Go's nodes and groups.
#pragma once

#include <algorithm>
#include <chrono>
#include <memory>
#include <mutex>
#include <torch/csrc/distributed/c10d/Store.hpp>
#include <unordered_map>
#include <vector>

#include "completer.h"
#include "runtime.h"

namespace mooncake {

using std::chrono::milliseconds;

// How long unfinished calls get when their group is dropped or the interpreter exits.
constexpr milliseconds kGrace{2000};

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
    Check(mooncake_group_open(node.handle(), &config, group->handle_.target()));
    std::lock_guard lock(all_mutex_);
    all_.emplace(group.get(), group);
    return group;
  }

  ~Group() {
    if (forked || !handle_) return;
    WithoutGil released;
    ErrorOf(mooncake_group_shutdown(handle_, kGrace.count()));
    // A destructor cannot raise the Ctrl-C that it swallowed, so it leaves another one pending.
    if (std::exchange(callback_error, nullptr)) PyErr_SetInterrupt();
    std::lock_guard lock(all_mutex_);
    all_.erase(this);
  }

  void Abort() {
    Entry entry;
    mooncake_group_abort(handle_);
  }

  void Shutdown() {
    // The group is the parent's.
    if (forked) return;
    // The interrupted call is below on this stack, and could not be waited for.
    if (in_signal_handler) return Abort();
    Entry entry;
    Check(mooncake_group_shutdown(handle_, MOONCAKE_GROUP_TIMEOUT));
  }

  // Afterwards nothing touches a tensor or takes the GIL in the background.
  static void ShutdownAllAtExit() {
    if (forked) return;
    WithoutGil released;
    exiting = true;
    std::vector<std::shared_ptr<Group>> groups;
    {
      std::lock_guard lock(all_mutex_);
      for (const auto& [address, group] : all_) groups.push_back(group.lock());
    }
    const auto deadline = std::chrono::steady_clock::now() + kGrace;
    for (const auto& group : groups) {
      const auto left =
          std::chrono::ceil<milliseconds>(deadline - std::chrono::steady_clock::now());
      if (group)
        ErrorOf(mooncake_group_shutdown(group->handle_, std::max<int64_t>(left.count(), 0)));
    }
    Completer::Get().Stop(kGrace);
  }

  mooncake_handle handle() const { return handle_; }

 private:
  static inline std::mutex all_mutex_;
  // It is never destroyed, since groups may outlive static destructors.
  static inline auto& all_ = *new std::unordered_map<Group*, std::weak_ptr<Group>>;

  Handle handle_;
};

}  // namespace mooncake
