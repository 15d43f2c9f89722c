// Whether views share memory, for the runtime and for exported kernels. Each answer is exact,
// except that a search that takes more than a million steps answers "yes". This file needs
// <algorithm>, <array>, <cstdlib> and `size_of(view.dtype)`.

using i64 = __INT64_TYPE__;

constexpr int kMostAxes = 8;

template <class View>
bool is_empty(const View& view) {
  return std::count(view.shape, view.shape + view.rank, 0) > 0;
}

/// The addresses from a view's lowest byte to just past its highest. Empty for an empty view.
struct ByteRange {
  i64 begin = 0;
  i64 end = 0;

  template <class View>
  explicit ByteRange(const View& view) {
    if (is_empty(view)) return;
    begin = reinterpret_cast<i64>(view.data);
    end = begin + size_of(view.dtype);
    for (int axis = 0; axis < view.rank; ++axis) {
      const i64 distance = (view.shape[axis] - 1) * view.strides[axis] * size_of(view.dtype);
      (distance < 0 ? begin : end) += distance;
    }
  }

  i64 size() const { return end - begin; }
};

/// Decides whether a sum can equal a target. Each summand is a step times a count, which may be
/// anything from 0 to the summand's limit.
class Knapsack {
 public:
  void add(i64 step, i64 limit) {
    if (step == 0 || limit <= 0) return;
    reach_ += step * limit;
    auto* place = std::find_if(summands_.begin(), summands_.begin() + size_,
                               [&](Summand t) { return t.step <= step; });
    if (place != summands_.begin() + size_ && place->step == step) {
      place->limit += limit;
    } else {
      std::copy_backward(place, summands_.begin() + size_, summands_.begin() + size_ + 1);
      *place = {step, limit};
      ++size_;
    }
  }

  bool reaches(i64 target) { return target >= 0 && target <= reach_ && search(0, target, reach_); }

 private:
  struct Summand {
    i64 step;
    i64 limit;
  };

  // The largest step comes first. For a view of a dense array, only one or two counts then remain
  // to be tried at each level.
  bool search(int next, i64 target, i64 reach) {
    if (next == size_) return target == 0;
    const Summand summand = summands_[next];
    const i64 rest = reach - summand.step * summand.limit;
    for (i64 count = std::min(summand.limit, target / summand.step); count >= 0; --count) {
      const i64 left = target - count * summand.step;
      if (left > rest) break;
      if (--tries_left_ < 0 || search(next + 1, left, rest)) return true;
    }
    return false;
  }

  std::array<Summand, 2 * kMostAxes + 1> summands_;
  int size_ = 0;
  i64 reach_ = 0;
  int tries_left_ = 1 << 20;
};

// The views share a byte if an offset up from the lowest byte of `a` and an offset down from the
// highest byte of `b` add up to the distance between those two bytes.
template <class View>
bool overlap(const View& a, const View& b) {
  const ByteRange first(a);
  const ByteRange second(b);
  if (first.end <= second.begin || second.end <= first.begin) return false;
  const int unit = std::min(size_of(a.dtype), size_of(b.dtype));
  Knapsack sum;
  for (const View* view : {&a, &b}) {
    const int units = size_of(view->dtype) / unit;
    sum.add(1, units - 1);
    for (int axis = 0; axis < view->rank; ++axis) {
      if (view->shape[axis] > 1)
        sum.add(std::abs(view->strides[axis]) * units, view->shape[axis] - 1);
    }
  }
  return sum.reaches((second.end - first.begin) / unit - 1);
}

// Two indices have one address if the distance along the first axis in which they differ is
// cancelled by the distances along the later axes.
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

/// Whether each index addresses the same bytes in both views.
template <class View>
bool same_elements(const View& a, const View& b) {
  if (a.data != b.data || a.rank != b.rank || size_of(a.dtype) != size_of(b.dtype)) return false;
  for (int axis = 0; axis < a.rank; ++axis) {
    if (a.shape[axis] != b.shape[axis] || (a.shape[axis] > 1 && a.strides[axis] != b.strides[axis]))
      return false;
  }
  return true;
}
