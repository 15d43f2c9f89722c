#include "backends/check/region.h"

#include <algorithm>

namespace tilewright::check {

Region::Region(std::string name, const TensorView& tensor)
    : name(std::move(name)),
      dtype(tensor.dtype),
      shape(tensor.shape, tensor.shape + tensor.rank),
      strides(tensor.strides, tensor.strides + tensor.rank),
      data(static_cast<char*>(tensor.data)),
      is_tensor(true) {}

Region::Region(std::string name, DType dtype, const Extents& shape, bool staged)
    : name(std::move(name)),
      dtype(dtype),
      shape(shape),
      strides(dense_strides(shape)),
      storage(volume(shape) * size_of(dtype)),
      data(storage.data()),
      is_tensor(false),
      staged(staged),
      valid(shape),
      defined(staged ? volume(shape) : 0) {}

std::string Region::element_text(int64_t element) const {
  const std::string index = index_text(unflatten(element, shape));
  return is_tensor ? name + index : cat("element ", index, " of ", name);
}

void Region::resize(const Extents& extents) {
  valid = extents;
  if (valid == shape) return;
  for (Rows row(shape); row; ++row) {
    const bool inside = std::equal(row.at.begin(), row.at.end(), valid.begin(), std::less<>());
    std::fill(defined.begin() + row.first + (inside ? valid.back() : 0),
              defined.begin() + row.first + row.length, 0);
  }
}

void Lanes::locate(const ir::Node* access, const Extents& shape, Inputs inputs,
                   const std::string& name, const Extents& bounds, const Extents& strides,
                   const Progress& progress) {
  const Inputs coordinates = inputs.subspan(1);
  const Extents places = dense_strides(bounds);
  active = volume(shape);
  elements.resize(active);
  offsets.resize(active);
  struct Axis {
    Operand coordinate;
    uint64_t bound, place, stride;
  };
  std::vector<Axis> moving;
  for (Rows row(shape); row; ++row) {
    // What does not change along the row is worked out once. Unsigned, a negative index is too
    // large.
    uint64_t first_element = 0;
    uint64_t first_offset = 0;
    bool row_outside = false;
    moving.clear();
    for (size_t i = 0; i < coordinates.size(); ++i) {
      const Axis axis = {row.of(*coordinates[i]), static_cast<uint64_t>(bounds[i]),
                         static_cast<uint64_t>(places[i]), static_cast<uint64_t>(strides[i])};
      if (axis.coordinate.stride != 0) {
        moving.push_back(axis);
        continue;
      }
      const uint64_t position = axis.coordinate[0].integer;
      row_outside |= position >= axis.bound;
      first_element += position * axis.place;
      first_offset += position * axis.stride;
    }
    const Operand mask = row.of(*inputs[0]);
    int64_t* const row_elements = &elements[row.first];
    int64_t* const row_offsets = &offsets[row.first];
    if (moving.size() == 1 && mask.stride == 0 && mask[0].integer && !row_outside) {
      // The usual row. If it has a bad lane, the general loop finds which.
      const Axis axis = moving[0];
      uint64_t highest = 0;
      for (int64_t lane = 0, length = row.length; lane < length; ++lane) {
        const uint64_t position = axis.coordinate.data[lane].integer;
        highest = std::max(highest, position);
        row_elements[lane] = static_cast<int64_t>(first_element + position * axis.place);
        row_offsets[lane] = static_cast<int64_t>(first_offset + position * axis.stride);
      }
      if (highest < axis.bound) continue;
    }
    for (int64_t lane = 0, length = row.length; lane < length; ++lane) {
      uint64_t element = first_element;
      uint64_t offset = first_offset;
      bool outside = row_outside;
      for (const Axis& axis : moving) {
        const uint64_t position = axis.coordinate.data[lane].integer;
        outside |= position >= axis.bound;
        element += position * axis.place;
        offset += position * axis.stride;
      }
      if (!mask[lane].integer) {
        row_elements[lane] = kMasked;
        --active;
      } else if (outside) {
        Extents index;
        for (const Value* coordinate : coordinates)
          index.push_back(row.of(*coordinate)[lane].integer);
        progress.fail(access, access->op == ir::Op::Load ? "a load" : "a store", " at index ",
                      index_text(index), " is out of range for ", name, ", which has shape ",
                      tuple_text(bounds));
      } else {
        row_elements[lane] = static_cast<int64_t>(element);
        row_offsets[lane] = static_cast<int64_t>(offset);
      }
    }
  }
}

}  // namespace tilewright::check
