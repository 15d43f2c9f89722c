#pragma once

// PyTorch's storages, as the offloader's C++ sees them.

#include <filesystem>
#include <functional>
#include <optional>

#include "bindings.h"
#include "offload/store.h"

namespace tilewright::python {

/// Takes a torch.UntypedStorage. A store must have been made before.
std::shared_ptr<offload::Storage> storage_from(nb::object storage);
const nb::object& object_of(const offload::Storage& storage);

/// The two stores. They raise if PyTorch's storages do not behave as is assumed.
std::unique_ptr<offload::Store> disk_store(const std::optional<std::filesystem::path>& folder,
                                           bool verify);
std::unique_ptr<offload::Store> pinned_store(int device,
                                             std::function<nb::object(size_t)> allocate);

}  // namespace tilewright::python
