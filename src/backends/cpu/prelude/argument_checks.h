// The checks of a call's tensors, compiled into the runtime and copied into exported kernels. This
// file follows overlap_search.h, and also needs <cstdio>, <string_view> and `name_of(view.dtype)`.
//
// Each check returns null if all is well, and otherwise the message that it has put in `error`.

/// The tensors of one argument: none, one, or the members of a list.
template <class View>
struct ArgumentViews {
  const char* name;
  bool is_list;
  const View* views;
  i64 count;
};

/// A message in a buffer of fixed size, since an exported kernel links only the C library.
class ErrorText {
 public:
  /// Appends the parts, and returns the whole message.
  template <class... Parts>
  const char* add(const Parts&... parts) {
    (append(parts), ...);
    return text_;
  }

  /// As `add`, after the name of one tensor of an argument, such as "x" or "xs[2]".
  template <class View, class... Parts>
  const char* about(const ArgumentViews<View>& argument, i64 member, const Parts&... parts) {
    return argument.is_list ? add(argument.name, "[", member, "]", parts...)
                            : add(argument.name, parts...);
  }

  /// Appends numbers as Python writes a tuple.
  const char* add_tuple(const i64* values, int count) {
    add("(");
    for (int i = 0; i < count; ++i) add(i > 0 ? ", " : "", values[i]);
    return add(count == 1 ? ",)" : ")");
  }

  void clear() { size_ = 0; }
  const char* text() const { return size_ > 0 ? text_ : nullptr; }

 private:
  void append(std::string_view part) {
    const size_t kept = std::min(part.size(), sizeof text_ - 1 - size_);
    *std::copy_n(part.data(), kept, text_ + size_) = 0;
    size_ += kept;
  }

  void append(i64 number) {
    char digits[24];
    snprintf(digits, sizeof digits, "%lld", static_cast<long long>(number));
    append(digits);
  }

  size_t size_ = 0;
  char text_[2048];
};

/// Checks that one tensor can be addressed, and that sums of a few offsets into it cannot overflow.
template <class View>
const char* check_view(const ArgumentViews<View>& argument, i64 member, ErrorText& error) {
  const View& view = argument.views[member];
  const auto refuse = [&](const auto&... parts) { return error.about(argument, member, parts...); };
  if (view.rank < 0 || view.rank > kMostAxes)
    return refuse(" has ", view.rank, " axes, but at most ", kMostAxes, " are supported");
  i64 count = 1;
  bool count_overflows = false;
  double reach = 0;
  for (int axis = 0; axis < view.rank; ++axis) {
    const i64 extent = view.shape[axis];
    if (extent < 0 || extent > i64{1} << 48)
      return refuse(" has an axis of length ", extent, ", which is not between 0 and 2**48");
    count_overflows |= __builtin_mul_overflow(count, extent, &count);
    reach += (extent - 1) * __builtin_fabs(static_cast<double>(view.strides[axis]));
  }
  if (is_empty(view)) return nullptr;
  if (count_overflows) return refuse(" has more elements than an int64 can count");
  if (reach >= 0x1p56) return refuse(" has strides that reach beyond any memory");
  if (!view.data) return refuse(" has elements but no memory");
  if (reinterpret_cast<i64>(view.data) & (size_of(view.dtype) - 1)) {
    return refuse(" starts at an address that is not aligned for ", name_of(view.dtype),
                  "; pass a copy of it");
  }
  return nullptr;
}

/// Checks each tensor of an argument, and that those of a list have one type and one rank.
template <class View>
const char* check_views(const ArgumentViews<View>& argument, ErrorText& error) {
  for (i64 member = 0; member < argument.count; ++member) {
    if (check_view(argument, member, error)) return error.text();
    const View& view = argument.views[member];
    const View& first = argument.views[0];
    if (view.dtype == first.dtype && view.rank == first.rank) continue;
    error.about(argument, member, " is ", name_of(view.dtype), " ");
    error.add_tuple(view.shape, view.rank);
    error.add(", but ", argument.name, "[0] is ", name_of(first.dtype), " ");
    error.add_tuple(first.shape, first.rank);
    return error.add("; the tensors of a list need one type and one number of axes");
  }
  return nullptr;
}

/// Checks that each element of an output can be written, and has memory of its own.
template <class View>
const char* check_output(const ArgumentViews<View>& argument, ErrorText& error) {
  for (i64 member = 0; member < argument.count; ++member) {
    const View& view = argument.views[member];
    if (!view.writable) {
      return error.about(argument, member,
                         " is read-only, but the kernel writes it; pass a writable copy");
    }
    if (!overlaps_itself(view)) continue;
    error.about(argument, member, " is written, but overlaps itself (shape ");
    error.add_tuple(view.shape, view.rank);
    error.add(", strides ");
    error.add_tuple(view.strides, view.rank);
    return error.add(
        "), as an expanded tensor does; pass one in which each element has its own memory");
  }
  return nullptr;
}

/// Checks that whatever overlaps an output is the very same view. `argument_at(i)` gives the
/// ArgumentViews of parameter i. `share(i, j)` is called where two parameters have the same view,
/// and returns null to allow that, or else advice for the message.
template <class View, class ArgumentAt, class Share>
const char* check_aliasing(LocatedView<View>* first, LocatedView<View>* last,
                           ArgumentAt argument_at, Share share, ErrorText& error) {
  find_overlaps(first, last, [&](const LocatedView<View>& output, const LocatedView<View>& other) {
    const char* advice = same_elements(*output.view, *other.view)
                             ? share(output.parameter, other.parameter)
                             : " without being the same view; pass a copy of one of them";
    if (!advice) return false;
    error.about(argument_at(output.parameter), output.member, " is written, and overlaps ");
    error.about(argument_at(other.parameter), other.member, advice);
    return true;
  });
  return error.text();
}

/// The first member of a list whose shape is not that of member 0, or 0 if all shapes are equal.
template <class View>
i64 first_ragged_member(const View* views, i64 count) {
  for (i64 member = 1; member < count; ++member) {
    if (!std::equal(views->shape, views->shape + views->rank, views[member].shape)) return member;
  }
  return 0;
}

/// Whether code that takes the stride of a negative `axis` to be 1 addresses these views correctly.
template <class View>
bool have_unit_stride(const View* views, i64 count, int axis) {
  return axis == 0 || std::all_of(views, views + count, [&](const View& view) {
           const int at = view.rank + axis;
           return at < 0 || view.strides[at] == 1 || view.shape[at] == 1 || is_empty(view);
         });
}
