#pragma once

#include <memory>
#include <string>

#include "backends/check/model.h"
#include "backends/check/progress.h"
#include "backends/check/tiles.h"
#include "tilewright/argument.h"

namespace tilewright::check {

struct History;

/// Memory that a kernel can index: a tensor, a variable, a scratch buffer or one of a queue's.
struct Region {
  Region(std::string name, const TensorView& tensor);

  /// Owns its memory. `staged` memory is the kernel's to manage, so its use is checked.
  Region(std::string name, DType dtype, const Extents& shape, bool staged);

  /// "y[3, 17]"
  std::string element_text(int64_t element) const;

  /// Forgets the elements outside `extents`, which become the valid ones.
  void resize(const Extents& extents);

  std::string name;
  DType dtype;
  Extents shape;
  Extents strides;
  std::vector<char> storage;
  char* data;
  bool is_tensor;

  std::shared_ptr<History> history;  ///< Shared by all names of a written tensor.

  bool staged = false;
  Extents valid;              ///< The shape of the data that a staged buffer holds.
  std::vector<char> defined;  ///< Whether each element of a staged buffer has been written.
  DeviceModel::Buffer usage = {};
};

/// The lanes of one load or store.
struct Lanes {
  static constexpr int64_t kMasked = -1;

  std::vector<int64_t> elements;  ///< In row-major order of the memory's shape.
  std::vector<int64_t> offsets;   ///< In elements, by the memory's strides.
  int64_t active = 0;

  /// Fails at the first lane that is out of range. `inputs` are the mask and the coordinates.
  void locate(const ir::Node* access, const Extents& shape, Inputs inputs, const std::string& name,
              const Extents& bounds, const Extents& strides, const Progress& progress);

  /// Calls `visit(lane, element)` for each lane that is not masked.
  template <class Visit>
  void each(Visit visit) const {
    for (size_t lane = 0; lane < elements.size(); ++lane) {
      if (elements[lane] != kMasked) visit(lane, elements[lane]);
    }
  }
};

}  // namespace tilewright::check
