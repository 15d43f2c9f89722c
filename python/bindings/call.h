#pragma once

#include <optional>
#include <string>
#include <vector>

#include "bindings.h"
#include "tilewright/argument.h"

namespace tilewright::python {

/// The arguments of one call, converted without copying any tensor. The tensors are kept alive for
/// as long as this object.
class Call {
 public:
  explicit Call(size_t count);

  /// Throws an ArgumentError that names `name` if `object` is not something that a kernel takes.
  void add(nb::handle object, const std::string& name);

  /// Increments the version of each PyTorch tensor at a position for which `written` is true.
  template <class Written>
  void bump_versions(Written written) const {
    nb::list changed;
    for (const auto& tensor : torch_tensors_) {
      if (written(tensor.first)) changed.append(tensor.second);
    }
    if (!changed.empty()) increment_versions(changed);
  }

  /// The current stream of the first tensor whose library can report one, or else the default
  /// one. Other libraries are told to make their tensors ready on it.
  void* stream();

  std::vector<Argument> arguments;

 private:
  static void increment_versions(nb::handle tensors);

  /// False if `object` is no tensor at all.
  bool view(nb::handle object, TensorView& out);
  void view_through_capsule(nb::handle object, TensorView& out);
  nb::object export_capsule(nb::handle object, bool on_gpu);
  void view_array(nb::handle array, TensorView& out);
  Argument convert(nb::handle object, const std::string& name);

  std::vector<nb::object> owners_;
  std::vector<std::pair<size_t, nb::handle>> torch_tensors_;
  bool may_be_traced_ = false;
  std::optional<void*> stream_;
  std::vector<nb::object> ready_on_default_stream_;
};

}  // namespace tilewright::python
