#include <nanobind/ndarray.h>
#include <nanobind/stl/filesystem.h>
#include <nanobind/stl/function.h>
#include <nanobind/stl/optional.h>
#include <nanobind/stl/shared_ptr.h>
#include <nanobind/stl/string.h>

#include "bindings.h"
#include "offload/checksum.h"
#include "offload/disk_store.h"
#include "offload/engine.h"
#include "offload/pinned_store.h"

namespace tilewright::python {
namespace {

using namespace nb::literals;
using namespace offload;

// A call may wait for another thread to leave the engine, and that thread may need the GIL.
using WithoutGil = nb::call_guard<nb::gil_scoped_release>;

/// What `tilewright._torch_private.storages.functions` returns.
struct StorageFunctions {
  nb::handle identity, use_count, make_resizable;
};

StorageFunctions storage_functions;

/// Raises if PyTorch's storages do not behave as is assumed here.
void find_storage_functions() {
  const nb::object found =
      nb::module_::import_("tilewright._torch_private.storages").attr("functions")();
  if (storage_functions.identity) return;
  const auto keep = [&](const char* name) { return nb::getattr(found, name).release(); };
  storage_functions = {keep("identity"), keep("use_count"), keep("make_resizable")};
}

/// A torch.UntypedStorage. Only compiled functions are called, so Ctrl-C cannot surface here.
class TorchStorage : public Storage {
 public:
  explicit TorchStorage(nb::object storage)
      : storage_(std::move(storage)),
        identity_(nb::cast<uintptr_t>(storage_functions.identity(storage_))) {}

  ~TorchStorage() override {
    const nb::gil_scoped_acquire gil;
    storage_.reset();
  }

  std::span<std::byte> bytes() const override {
    const nb::gil_scoped_acquire gil;
    return {reinterpret_cast<std::byte*>(nb::cast<uintptr_t>(storage_.attr("data_ptr")())),
            nb::cast<size_t>(storage_.attr("nbytes")())};
  }

  /// Tensors refer to the storage, and so does its one Python object, which others may hold too.
  bool shared() const override {
    const nb::gil_scoped_acquire gil;
    if (Py_REFCNT(storage_.ptr()) > 1) return true;
    return nb::cast<int64_t>(storage_functions.use_count(identity_)) > 1;
  }

  uintptr_t identity() const override { return identity_; }
  const nb::object& object() const { return storage_; }

 private:
  nb::object storage_;
  uintptr_t identity_;
};

std::shared_ptr<Storage> adopt(std::shared_ptr<std::byte> memory, size_t size) {
  using Owner = std::shared_ptr<std::byte>;
  const nb::gil_scoped_acquire gil;
  std::byte* const start = memory.get();
  const nb::capsule owner(new Owner(std::move(memory)),
                          [](void* held) noexcept { delete static_cast<Owner*>(held); });
  const nb::object tensor = nb::ndarray<nb::pytorch, uint8_t>(start, {size}, owner).cast();
  return std::make_shared<TorchStorage>(
      storage_functions.make_resizable(tensor.attr("untyped_storage")()));
}

std::shared_ptr<Engine> on_disk(int64_t budget, const std::optional<fs::path>& named, bool verify) {
  find_storage_functions();
  const fs::path folder = named ? *named : default_folder();
  return Engine::create(budget,
                        std::make_unique<DiskStore>(DiskStore::Options{folder, verify}, adopt));
}

std::shared_ptr<Engine> in_pinned_memory(int64_t budget, int device,
                                         std::function<nb::object(size_t)> allocate) {
  find_storage_functions();
  // PyTorch allocates for the current stream, which is also the stream that the engine passes.
  const auto allocate_storage = [allocate = std::move(allocate)](size_t size, Stream) {
    const nb::gil_scoped_acquire gil;
    return std::make_shared<TorchStorage>(allocate(size));
  };
  return Engine::create(budget, std::make_unique<PinnedStore>(device, allocate_storage));
}

}  // namespace

void bind_offload_engine(nb::module_& module) {
  nb::class_<Engine::SaveHandle>(module, "SaveHandle")
      .def("load", [](Engine::SaveHandle& saved, Stream stream) {
        std::shared_ptr<Storage> storage;
        {
          const nb::gil_scoped_release released;
          storage = saved.load(stream);
        }
        return static_cast<const TorchStorage&>(*storage).object();
      });

  nb::class_<Engine>(module, "Engine")
      .def_static("on_disk", on_disk, "budget"_a, "folder"_a.none(), "verify"_a)
      .def_static("in_pinned_memory", in_pinned_memory)
      .def(
          "begin_forward",
          [](Engine& engine, std::optional<int64_t> needed_at, std::optional<int64_t> reload_at) {
            engine.begin_forward(needed_at ? std::optional(ScheduledBackward{*needed_at, reload_at})
                                           : std::nullopt);
          },
          "needed_at"_a.none(), "reload_at"_a.none(), WithoutGil())
      .def("end_forward", &Engine::end_forward, WithoutGil())
      .def("abandon_forward", &Engine::abandon_forward, WithoutGil())
      .def("save",
           [](Engine& engine, nb::object storage, std::string name, Stream stream) {
             auto held = std::make_shared<TorchStorage>(std::move(storage));
             const nb::gil_scoped_release released;
             return engine.save(std::move(held), std::move(name), stream);
           })
      .def("note_unmanaged", &Engine::note_unmanaged, WithoutGil())
      .def("reach", &Engine::reach, WithoutGil())
      .def("await_offload", &Engine::await_offload, WithoutGil())
      .def("take_warning", &Engine::take_warning, WithoutGil())
      .def("report", &Engine::report, WithoutGil());

  module.def("is_in_memory", is_in_memory);
  module.def("try_folder", [](const fs::path& folder) { const SpillFile file(folder); });
  module.def(
      "checksum",
      [](uintptr_t address, size_t size) {
        return checksum({reinterpret_cast<const std::byte*>(address), size});
      },
      WithoutGil());
}

}  // namespace tilewright::python
