#include "runtime/overlap.h"

#include <algorithm>
#include <array>
#include <cstdlib>

namespace tilewright::runtime {
namespace {

/// Can a sum of terms, each a step times a count from 0 to its limit, hit a target?
class Knapsack {
 public:
  void add(int64_t step, int64_t limit) {
    if (step == 0 || limit <= 0) return;
    reach_ += step * limit;
    auto* place = std::find_if(terms_.begin(), terms_.begin() + size_,
                               [&](Term t) { return t.step <= step; });
    if (place != terms_.begin() + size_ && place->step == step) {
      place->limit += limit;
    } else {
      std::copy_backward(place, terms_.begin() + size_, terms_.begin() + size_ + 1);
      *place = {step, limit};
      ++size_;
    }
  }

  bool reaches(int64_t target) {
    return target >= 0 && target <= reach_ && search(0, target, reach_);
  }

 private:
  struct Term {
    int64_t step;
    int64_t limit;
  };

  // Largest step first. In a view of a dense array that leaves a choice or two at each level.
  bool search(int next, int64_t target, int64_t reach) {
    if (next == size_) return target == 0;
    const Term term = terms_[next];
    const int64_t rest = reach - term.step * term.limit;
    for (int64_t count = std::min(term.limit, target / term.step); count >= 0; --count) {
      const int64_t left = target - count * term.step;
      if (left > rest) break;
      if (--patience_ < 0 || search(next + 1, left, rest)) return true;
    }
    return false;
  }

  std::array<Term, 2 * kMaxRank + 1> terms_;
  int size_ = 0;
  int64_t reach_ = 0;
  int patience_ = 1 << 20;
};

}  // namespace

Bytes::Bytes(const TensorView& view) {
  if (view.size() == 0) return;
  begin = reinterpret_cast<intptr_t>(view.data);
  end = begin + size_of(view.dtype);
  for (int axis = 0; axis < view.rank; ++axis) {
    const int64_t distance = (view.shape[axis] - 1) * view.strides[axis] * size_of(view.dtype);
    (distance < 0 ? begin : end) += distance;
  }
}

// Walk up from the lowest byte of one view and down from the highest of the other: do they meet?
bool overlap(const TensorView& a, const TensorView& b) {
  const Bytes first(a);
  const Bytes second(b);
  if (first.end <= second.begin || second.end <= first.begin) return false;
  const int unit = std::min(size_of(a.dtype), size_of(b.dtype));
  Knapsack sum;
  for (const TensorView* view : {&a, &b}) {
    const int units = size_of(view->dtype) / unit;
    sum.add(1, units - 1);
    for (int axis = 0; axis < view->rank; ++axis) {
      if (view->shape[axis] > 1)
        sum.add(std::abs(view->strides[axis]) * units, view->shape[axis] - 1);
    }
  }
  return sum.reaches((second.end - first.begin) / unit - 1);
}

// Two indices meet if some axis is the first in which they differ, and the later axes make that up.
bool overlaps_itself(const TensorView& view) {
  if (view.size() == 0) return false;
  for (int first = 0; first < view.rank; ++first) {
    if (view.shape[first] == 1) continue;
    Knapsack sum;
    sum.add(std::abs(view.strides[first]), view.shape[first] - 2);
    int64_t target = -std::abs(view.strides[first]);
    for (int axis = first + 1; axis < view.rank; ++axis) {
      if (view.shape[axis] == 1) continue;
      sum.add(std::abs(view.strides[axis]), 2 * (view.shape[axis] - 1));
      target += std::abs(view.strides[axis]) * (view.shape[axis] - 1);
    }
    if (sum.reaches(target)) return true;
  }
  return false;
}

bool same_elements(const TensorView& a, const TensorView& b) {
  if (a.data != b.data || a.rank != b.rank || size_of(a.dtype) != size_of(b.dtype)) return false;
  for (int axis = 0; axis < a.rank; ++axis) {
    if (a.shape[axis] != b.shape[axis] || (a.shape[axis] > 1 && a.strides[axis] != b.strides[axis]))
      return false;
  }
  return true;
}

}  // namespace tilewright::runtime
