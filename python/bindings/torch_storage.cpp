#include "torch_storage.h"

#include <nanobind/ndarray.h>

#include "offload/disk_store.h"
#include "offload/pinned_store.h"

namespace tilewright::python {
namespace {

using namespace offload;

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

}  // namespace

std::shared_ptr<Storage> storage_from(nb::object storage) {
  return std::make_shared<TorchStorage>(std::move(storage));
}

const nb::object& object_of(const Storage& storage) {
  return static_cast<const TorchStorage&>(storage).object();
}

std::unique_ptr<Store> disk_store(const std::optional<fs::path>& folder, bool verify) {
  find_storage_functions();
  return std::make_unique<DiskStore>(
      DiskStore::Options{folder ? *folder : default_folder(), verify}, adopt);
}

std::unique_ptr<Store> pinned_store(int device, std::function<nb::object(size_t)> allocate) {
  find_storage_functions();
  // PyTorch allocates for the current stream, which is also the stream that the engine passes.
  return std::make_unique<PinnedStore>(device,
                                       [allocate = std::move(allocate)](size_t size, Stream) {
                                         const nb::gil_scoped_acquire gil;
                                         return storage_from(allocate(size));
                                       });
}

}  // namespace tilewright::python
