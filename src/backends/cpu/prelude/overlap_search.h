// Finds the views of a call that share memory with an output, in about n log n steps. This file
// follows overlap.h, and also needs <numeric> and <tuple>.
//
// Columns and blocks of one matrix all span the same addresses, but differ modulo its row stride.
// So the search is a k-d tree, whose coordinates are the address and its remainders by the strides.
// A split only separates views that cannot meet, and `overlap` decides the pairs that remain.

/// One tensor of a call, with its addresses and its place among the arguments.
template <class View>
struct LocatedView {
  ByteRange bytes;
  const View* view;
  bool written;
  int parameter;
  i64 member;
};

/// Writes a LocatedView to `out` for each tensor of one argument, and returns the advanced `out`.
template <class View, class Output>
Output locate(const View* views, i64 count, bool written, int parameter, Output out) {
  for (i64 member = 0; member < count; ++member)
    *out++ =
        LocatedView<View>{ByteRange(views[member]), views + member, written, parameter, member};
  return out;
}

/// A range that holds `(address - origin) % modulus` for every byte of a view. A modulus of 0 gives
/// the range of the addresses themselves.
template <class View>
ByteRange remainders(const LocatedView<View>& located, i64 origin, i64 modulus) {
  ByteRange span = located.bytes;
  if (modulus == 0) return span;
  const View& view = *located.view;
  span.begin = (span.begin - origin) % modulus;
  if (span.begin < 0) span.begin += modulus;
  span.end = span.begin + size_of(view.dtype);
  for (int axis = 0; axis < view.rank; ++axis) {
    if (view.shape[axis] == 1) continue;
    const i64 step = std::abs(view.strides[axis]) * size_of(view.dtype);
    span.end += step % modulus * (view.shape[axis] - 1);
  }
  if (span.end > modulus) span.begin = 0, span.end = modulus;
  return span;
}

template <class View, class Report>
class OverlapSearch {
 public:
  using Item = LocatedView<View>;

  explicit OverlapSearch(Report report) : report_(report) {}

  bool run(Item* first, Item* last) {
    last = std::remove_if(first, last, [](const Item& item) { return item.bytes.size() == 0; });
    std::sort(first, last, [](const Item& a, const Item& b) {
      return std::tie(a.bytes.begin, a.parameter, a.member) <
             std::tie(b.bytes.begin, b.parameter, b.member);
    });
    // No split can separate a view from its repeats in a list, so only the first is kept.
    last = std::unique(first, last, [&](const Item& a, const Item& b) {
      if (a.parameter != b.parameter || !same_elements(*a.view, *b.view)) return false;
      if (a.written) compare(a, b);
      return true;
    });
    while (first != last) {
      Item* next = first + 1;
      for (i64 end = first->bytes.end; next != last && next->bytes.begin < end; ++next)
        end = std::max(end, next->bytes.end);
      if (next - first > 1) search(first, next);
      first = next;
    }
    return stopped_;
  }

 private:
  static constexpr int kFewOutputs = 4;
  static constexpr int kMostModuli = 2 * kMostAxes + 2;

  /// A view that has remainders on both sides of `at` belongs to both halves.
  struct Split {
    i64 origin = 0;
    i64 modulus = 0;
    i64 at = 0;

    bool below(const Item& item) const { return remainders(item, origin, modulus).begin < at; }
    bool above(const Item& item) const { return remainders(item, origin, modulus).end > at; }
  };

  void compare(const Item& a, const Item& b) {
    if (stopped_ || !overlap(*a.view, *b.view)) return;
    const bool swap =
        b.written && std::tie(b.parameter, b.member) < std::tie(a.parameter, a.member);
    stopped_ = swap ? report_(b, a) : report_(a, b);
  }

  void search(Item* first, Item* last) {
    if (stopped_) return;
    Item* inputs = std::partition(first, last, [](const Item& item) { return item.written; });
    Split split;
    if (inputs - first <= kFewOutputs || !find_split(first, inputs, last, split)) {
      for (Item* output = first; output != inputs && !stopped_; ++output) {
        for (Item* other = output + 1; other != last; ++other) compare(*output, *other);
      }
      return;
    }
    Item* middle = std::partition(first, last, [&](const Item& item) { return split.below(item); });
    search(first, middle);
    search(std::partition(first, middle, [&](const Item& item) { return !split.above(item); }),
           last);
  }

  /// Tries a split at each end of the median output. Succeeds if one of them removes at least an
  /// eighth of the pairs that must be compared.
  static bool find_split(Item* first, Item* inputs, Item* last, Split& best) {
    const double all_pairs = 1.0 * (inputs - first) * (last - first);
    double fewest = all_pairs;
    // A view that spans the origin is in both halves. Few views can span the start of an output.
    const i64 origin = first->bytes.begin;
    i64 moduli[kMostModuli];
    const int count = list_moduli(first, last, moduli);
    for (int i = 0; i < count && fewest > 0.625 * all_pairs; ++i) {
      Item* median = first + (inputs - first) / 2;
      std::nth_element(first, median, inputs, [&](const Item& a, const Item& b) {
        return remainders(a, origin, moduli[i]).begin < remainders(b, origin, moduli[i]).begin;
      });
      const ByteRange span = remainders(*median, origin, moduli[i]);
      for (const Split split :
           {Split{origin, moduli[i], span.begin}, Split{origin, moduli[i], span.end}}) {
        const double pairs = pairs_after(split, first, last);
        if (pairs < fewest) fewest = pairs, best = split;
      }
    }
    return fewest <= 0.875 * all_pairs;
  }

  static double pairs_after(Split split, const Item* first, const Item* last) {
    double views[2] = {};
    double outputs[2] = {};
    for (const Item* item = first; item != last; ++item) {
      const ByteRange span = remainders(*item, split.origin, split.modulus);
      const bool sides[] = {span.begin < split.at, split.at < span.end};
      for (int side = 0; side < 2; ++side) {
        views[side] += sides[side];
        outputs[side] += sides[side] && item->written;
      }
    }
    return outputs[0] * views[0] + outputs[1] * views[1];
  }

  /// The moduli worth trying: the greatest common divisor of the views' longest strides, 0, and the
  /// first few distinct strides. Returns their number.
  static int list_moduli(const Item* first, const Item* last, i64* moduli) {
    int count = 2;
    i64 common = 0;
    for (const Item* item = first; item != last; ++item) {
      const View& view = *item->view;
      i64 longest = 0;
      for (int axis = 0; axis < view.rank; ++axis) {
        if (view.shape[axis] == 1 || std::abs(view.strides[axis]) <= 1) continue;
        const i64 step = std::abs(view.strides[axis]) * size_of(view.dtype);
        longest = std::max(longest, step);
        if (count < kMostModuli && std::count(moduli + 2, moduli + count, step) == 0)
          moduli[count++] = step;
      }
      if (longest != common) common = std::gcd(common, longest);
    }
    moduli[0] = common;
    moduli[1] = 0;
    return count;
  }

  Report report_;
  bool stopped_ = false;
};

/// Calls `report(output, other)` for the pairs that overlap, some perhaps twice, until it returns
/// true. Returns whether it did. The range is reordered, and some of its items are overwritten.
template <class View, class Report>
bool find_overlaps(LocatedView<View>* first, LocatedView<View>* last, Report report) {
  return OverlapSearch<View, Report>(report).run(first, last);
}
