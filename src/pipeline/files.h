#pragma once

// Users' files. A failure is a `std::filesystem::filesystem_error`.

#include <filesystem>
#include <string>
#include <string_view>

namespace tilewright::pipeline {

/// A file of more than `most_bytes` is a `ScheduleError`.
std::string read_file(const std::filesystem::path& path, size_t most_bytes);

/// Replaces the file whole, or leaves it as it was. It keeps its permissions, and a link to it
/// stays a link. Pipes and devices cannot be replaced, so they are simply written to.
void write_file(const std::filesystem::path& path, std::string_view contents);

}  // namespace tilewright::pipeline
