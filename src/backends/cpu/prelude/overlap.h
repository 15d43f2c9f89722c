// Whether views share memory, for the runtime and for exported kernels. Each answer is exact,
// except that strides too tangled to settle quickly count as overlapping. It needs <algorithm>,
// <array> and <cstdlib>.

using i64 = __INT64_TYPE__;

constexpr int kMostAxes = 8;

template <class View>
int element_size(const View& view) {
  constexpr int kSizes[] = {1, 1, 1, 2, 4, 8, 2, 2, 4, 8};
  return kSizes[static_cast<int>(view.dtype)];
}

template <class View>
bool is_empty(const View& view) {
  return std::count(view.shape, view.shape + view.rank, 0) > 0;
}

/// The addresses from a view's lowest byte to just past its highest. Empty for an empty view.
struct Bytes {
  i64 begin = 0;
  i64 end = 0;

  template <class View>
  explicit Bytes(const View& view) {
    if (is_empty(view)) return;
    begin = reinterpret_cast<i64>(view.data);
    end = begin + element_size(view);
    for (int axis = 0; axis < view.rank; ++axis) {
      const i64 distance = (view.shape[axis] - 1) * view.strides[axis] * element_size(view);
      (distance < 0 ? begin : end) += distance;
    }
  }

  i64 size() const { return end - begin; }
};

/// Can a sum of terms, each a step times a count from 0 to its limit, hit a target?
class Knapsack {
 public:
  void add(i64 step, i64 limit) {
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

  bool reaches(i64 target) { return target >= 0 && target <= reach_ && search(0, target, reach_); }

 private:
  struct Term {
    i64 step;
    i64 limit;
  };

  // Largest step first. In a view of a dense array that leaves a choice or two at each level.
  bool search(int next, i64 target, i64 reach) {
    if (next == size_) return target == 0;
    const Term term = terms_[next];
    const i64 rest = reach - term.step * term.limit;
    for (i64 count = std::min(term.limit, target / term.step); count >= 0; --count) {
      const i64 left = target - count * term.step;
      if (left > rest) break;
      if (--patience_ < 0 || search(next + 1, left, rest)) return true;
    }
    return false;
  }

  std::array<Term, 2 * kMostAxes + 1> terms_;
  int size_ = 0;
  i64 reach_ = 0;
  int patience_ = 1 << 20;
};

// Walk up from the lowest byte of one view and down from the highest of the other: do they meet?
template <class View>
bool overlap(const View& a, const View& b) {
  const Bytes first(a);
  const Bytes second(b);
  if (first.end <= second.begin || second.end <= first.begin) return false;
  const int unit = std::min(element_size(a), element_size(b));
  Knapsack sum;
  for (const View* view : {&a, &b}) {
    const int units = element_size(*view) / unit;
    sum.add(1, units - 1);
    for (int axis = 0; axis < view->rank; ++axis) {
      if (view->shape[axis] > 1)
        sum.add(std::abs(view->strides[axis]) * units, view->shape[axis] - 1);
    }
  }
  return sum.reaches((second.end - first.begin) / unit - 1);
}

// Two indices meet if some axis is the first in which they differ, and the later axes make that up.
template <class View>
bool overlaps_itself(const View& view) {
  if (is_empty(view)) return false;
  for (int first = 0; first < view.rank; ++first) {
    if (view.shape[first] == 1) continue;
    Knapsack sum;
    sum.add(std::abs(view.strides[first]), view.shape[first] - 2);
    i64 target = -std::abs(view.strides[first]);
    for (int axis = first + 1; axis < view.rank; ++axis) {
      if (view.shape[axis] == 1) continue;
      sum.add(std::abs(view.strides[axis]), 2 * (view.shape[axis] - 1));
      target += std::abs(view.strides[axis]) * (view.shape[axis] - 1);
    }
    if (sum.reaches(target)) return true;
  }
  return false;
}

/// Whether equal indices mean equal bytes.
template <class View>
bool same_elements(const View& a, const View& b) {
  if (a.data != b.data || a.rank != b.rank || element_size(a) != element_size(b)) return false;
  for (int axis = 0; axis < a.rank; ++axis) {
    if (a.shape[axis] != b.shape[axis] || (a.shape[axis] > 1 && a.strides[axis] != b.strides[axis]))
      return false;
  }
  return true;
}
