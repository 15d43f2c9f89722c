#pragma once

#include <memory>
#include <string>

#include "backends/cpu/codegen.h"

namespace tilewright::runtime {

/// Generated code, compiled or found in the cache, and loaded.
class Library {
 public:
  Library(const std::string& source, const cpu::Target& target);

  cpu::abi::Entry entry() const { return entry_; }

 private:
  std::shared_ptr<void> handle_;
  cpu::abi::Entry entry_ = nullptr;
};

}  // namespace tilewright::runtime
