#pragma once

#include <atomic>
#include <memory>
#include <utility>

namespace tilewright {

/// A list that any thread may search and add to. It is lock-free, so a forked child cannot
/// inherit a held lock.
template <class T>
class AppendOnlyList {
 public:
  AppendOnlyList() = default;
  AppendOnlyList(const AppendOnlyList&) = delete;
  AppendOnlyList& operator=(const AppendOnlyList&) = delete;

  ~AppendOnlyList() {
    for (Link* link = head_; link;) delete std::exchange(link, link->next);
  }

  template <class Wanted>
  T* find(Wanted wanted) const {
    for (Link* link = head_; link; link = link->next) {
      if (wanted(link->value)) return &link->value;
    }
    return nullptr;
  }

  template <class... Arguments>
  T& emplace(Arguments&&... arguments) {
    auto* link = new Link{T(std::forward<Arguments>(arguments)...), head_};
    while (!head_.compare_exchange_weak(link->next, link)) {
    }
    return link->value;
  }

 private:
  struct Link {
    T value;
    Link* next;
  };
  std::atomic<Link*> head_ = nullptr;
};

}  // namespace tilewright
