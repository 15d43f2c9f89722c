#pragma once

#include <filesystem>
#include <initializer_list>
#include <string_view>

namespace tilewright {

struct FileText {
  std::filesystem::path path;
  std::string_view contents;
};

/// Writes files, and replaces none until all are complete on disk. Each keeps its permissions, and
/// a symbolic link stays a link. Pipes and devices cannot be replaced, so they are simply written
/// to. A failure is a `std::filesystem::filesystem_error`.
void replace_files(std::initializer_list<FileText> files);

}  // namespace tilewright
