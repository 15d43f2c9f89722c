// Schedule files: a row for each rank, and an action in each cell.

#include <algorithm>
#include <cerrno>
#include <fstream>
#include <system_error>
#include <utility>

#include "pipeline/check.h"
#include "pipeline/decode.h"
#include "support/interrupt.h"
#include "support/replace_files.h"
#include "support/text.h"
#include "timeline/escape.h"

namespace tilewright::pipeline {
namespace {

constexpr size_t kMaxFileBytes = size_t{1} << 30;
constexpr std::string_view kOverlap = "OVERLAP_F_B";

/// `path` may be a pipe, whose size is not known in advance.
std::string read_bytes(const std::filesystem::path& path) {
  std::error_code unknown;
  const uintmax_t size = std::filesystem::file_size(path, unknown);
  std::ifstream file(path, std::ios::binary);
  std::string bytes;
  std::string block(1 << 16, '\0');
  while (file) {
    poll_interrupt();
    if ((unknown ? bytes.size() : size) > kMaxFileBytes) {
      throw ScheduleError(
          cat("the file is larger than the limit of ", kMaxFileBytes >> 20, " MiB"));
    }
    bytes.append(block, 0, file.read(block.data(), std::ssize(block)).gcount());
  }
  if (file.eof() && !file.bad()) return bytes;
  throw std::filesystem::filesystem_error("cannot read", path, {errno, std::generic_category()});
}

/// Removes the text up to the first `separator` from `text`, and the separator too.
std::string_view take_until(std::string_view& text, char separator) {
  const std::string_view taken = text.substr(0, text.find(separator));
  text.remove_prefix(std::min(taken.size() + 1, text.size()));
  return taken;
}

/// Removes the first cell from `line`. No action holds a separator, so any of them ends a cell,
/// except for the semicolons within an overlap's brackets.
std::string_view take_cell(std::string_view& line, bool tabs_separate) {
  size_t end = 0;
  for (bool bracketed = false; end < line.size(); ++end) {
    const char c = line[end];
    if (c == '(' || c == ')') bracketed = c == '(';
    if (c == ',' || (c == '\t' && tabs_separate) || ((c == ';' || c == '|') && !bracketed)) break;
  }
  const std::string_view cell = trimmed(line.substr(0, end));
  line.remove_prefix(std::min(end + 1, line.size()));
  return cell;
}

std::string_view unquoted(std::string_view cell) {
  if (!cell.starts_with('"') && !cell.starts_with('\'')) return cell;
  if (cell.size() < 2 || cell.back() != cell.front()) {
    throw ScheduleError(cat(excerpt(cell), " has a quote that does not close at the cell's end"));
  }
  return trimmed(cell.substr(1, cell.size() - 2));
}

void parse_cell(std::string_view cell, Row& row) {
  if (cell.empty()) return;
  if (!cell.starts_with('(')) return row.push_back(Action::parse(cell));

  std::string_view rest = cell.substr(1);
  std::string_view parts = take_until(rest, ')');
  if (trimmed(parts).empty() || upper_case(trimmed(rest)) != kOverlap) {
    throw ScheduleError(cat(excerpt(cell), " is not an overlap, such as (0F3;1B0)", kOverlap));
  }
  for (bool joined = false; !parts.empty(); joined = true) {
    row.push_back(Action::parse(take_until(parts, ';')));
    row.back().joined = joined;
    if (!computes(row.back())) {
      throw ScheduleError(cat(excerpt(cell), " overlaps something other than F, I, W or B"));
    }
  }
}

void write_row(const Row& row, std::string& text) {
  for (size_t at = 0; at < row.size(); ++at) {
    poll_interrupt(at);
    const bool continues = at + 1 < row.size() && row[at + 1].joined;
    if (continues && !row[at].joined) text += '(';
    text += row[at].text();
    if (row[at].joined && !continues) text.append(")").append(kOverlap);
    text += continues ? ';' : at + 1 < row.size() ? ',' : '\n';
  }
}

/// PyTorch requires a wait for each send, and scales a stage's gradients only at a REDUCE_GRAD.
Row with_bookkeeping(const Shape& shape, const Row& program, const std::vector<int>& stages) {
  Row row;
  for (const Action action : program) {
    row.push_back(action);
    // The gradient has come back, so the forward's message has arrived and the wait is free.
    if (computes_input_gradient(action) && shape.crosses(action.stage)) {
      row.push_back(with_kind(action, Kind::WaitSendForward));
    }
  }
  for (const Action action : program) {
    if (action.kind == Kind::SendBackward) row.push_back(with_kind(action, Kind::WaitSendBackward));
  }
  for (const int stage : stages) {
    row.push_back(act(stage, Kind::ReduceGradients, -1));
    row.push_back(act(stage, Kind::WaitReduceGradients, -1));
  }
  return row;
}

}  // namespace

Schedule parse_csv(std::string_view bytes) {
  const std::string text = decode(bytes);
  Rows rows;
  std::vector<size_t> lines;
  std::vector<std::vector<uint32_t>> columns;
  std::string_view rest = text;
  for (size_t line_number = 1; !rest.empty(); ++line_number) {
    poll_interrupt();
    std::string_view line = take_until(rest, '\n');
    const std::string start = upper_case(trimmed(line).substr(0, 5));
    if (start.starts_with('#') || start.starts_with("SEP=") || start == "\"SEP=") continue;

    // In a line with commas a tab is only white space, and must not count as another column.
    const bool tabs_separate = line.find(',') == line.npos;
    Row row;
    std::vector<uint32_t> row_columns;
    for (uint32_t column = 1; !line.empty(); ++column) {
      poll_interrupt(column);
      try {
        parse_cell(unquoted(take_cell(line, tabs_separate)), row);
      } catch (const ScheduleError& error) {
        throw ScheduleError(cat(place(line_number, column), ": ", error.what()));
      }
      row_columns.resize(row.size(), column);
    }
    if (row.empty()) continue;
    rows.push_back(std::move(row));
    lines.push_back(line_number);
    columns.push_back(std::move(row_columns));
  }
  return checked(std::move(rows),
                 [&](int rank, size_t at) { return place(lines[rank], columns[rank][at]); });
}

Schedule read_csv(const std::filesystem::path& path) {
  try {
    return parse_csv(read_bytes(path));
  } catch (const ScheduleError& error) {
    throw ScheduleError(cat(timeline::printable(path.string()), ": ", error.what()));
  }
}

std::string Schedule::csv(bool transfers) const {
  std::string text;
  if (!transfers || any_action(plan_->rows, is_transfer)) {
    for (const Row& row : plan_->rows) write_row(row, text);
    return text;
  }
  const std::vector<std::vector<int>> stages = plan_->shape.stages_by_rank();
  const Rows rows = programs(*plan_, {}, true);
  for (int rank = 0; rank < ranks(); ++rank) {
    write_row(with_bookkeeping(plan_->shape, rows[rank], stages[rank]), text);
  }
  return text;
}

void write_csv(const Schedule& schedule, const std::filesystem::path& path, bool transfers) {
  replace_files({{path, schedule.csv(transfers)}});
}

}  // namespace tilewright::pipeline
