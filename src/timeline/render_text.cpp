#include <algorithm>
#include <string>
#include <string_view>
#include <vector>

#include "support/interrupt.h"
#include "support/text.h"
#include "tilewright/error.h"
#include "timeline/chart.h"
#include "timeline/escape.h"
#include "timeline/render.h"

namespace tilewright::timeline {
namespace {

constexpr int kMaxColumns = 100'000;
constexpr char kOutOfLetters = '#';

std::string spaces(int count) { return std::string(std::max(count, 0), ' '); }

/// A different letter for each kind, preferably from its last word: "copy in" is I.
IdTable<Kind, char> choose_letters(const IdTable<Kind>& kinds) {
  constexpr std::string_view kAlphabet = "ABCDEFGHIJKLMNOPQRSTUVWXYZabcdefghijklmnopqrstuvwxyz";
  std::string unused(kAlphabet);
  IdTable<Kind, char> letters(kinds.size(), kOutOfLetters);
  const auto claim = [&](KindId kind, char letter) {
    const size_t at = unused.find(letter);
    if (letters[kind] != kOutOfLetters || at == std::string::npos) return;
    letters[kind] = letter;
    unused.erase(at, 1);
  };

  // A kind of one letter appears in no legend, so it gets first choice.
  kinds.for_each([&](KindId id, const Kind& kind) {
    if (kind.name.size() == 1) claim(id, kind.name[0]);
  });
  kinds.for_each([&](KindId id, const Kind& kind) {
    const std::string last_word = kind.name.substr(kind.name.rfind(' ') + 1);
    for (const char letter : last_word + kind.name) {
      claim(id, letter >= 'a' && letter <= 'z' ? static_cast<char>(letter - 'a' + 'A') : letter);
    }
    if (!unused.empty()) claim(id, unused.front());
  });
  return letters;
}

std::string draw_row(const std::vector<Bar>& bars, const IdTable<Task>& tasks,
                     const IdTable<Kind, char>& letters, int columns) {
  std::string row(columns, '.');
  for (const Bar& bar : bars) {
    if (bar.is_narrow()) {
      char& cell = row[std::min(bar.begin, columns - 1)];
      if (cell == '.') cell = ':';
      continue;
    }
    const Task& task = tasks[bar.task];
    const size_t width = bar.end - bar.begin;
    const std::string number = task.number == kUnnumbered ? "" : std::to_string(task.number);
    std::string cells(1, letters[task.kind]);
    if (number.size() < width) cells += number;
    cells.resize(width, '=');
    row.replace(bar.begin, width, cells);
  }
  return row;
}

std::string draw_axis(double from, double to, int columns) {
  const std::string start = number_text(from);
  const std::string end = number_text(to);
  return cat(start, spaces(std::max(columns - display_width(start + end), 1)), end);
}

std::string draw_legend(const IdTable<Kind>& kinds, const IdTable<Kind, char>& letters,
                        const RenderOptions& options) {
  std::vector<std::string> entries;
  for (const KindId id : legend_order(kinds, options)) {
    const KindStyle* style = style_of(kinds[id], options);
    const std::string& meaning = style ? style->meaning : kinds[id].name;
    const bool needless = style ? meaning.empty() : meaning == std::string(1, letters[id]);
    if (letters[id] == kOutOfLetters || needless) continue;
    entries.push_back(cat(letters[id], " ", printable(meaning)));
  }
  if (std::find(letters.begin(), letters.end(), kOutOfLetters) != letters.end()) {
    entries.push_back(cat(kOutOfLetters, " others"));
  }
  if (!options.note.empty()) entries.push_back(printable(options.note));
  return join(entries, ", ");
}

}  // namespace

std::string render_text(const Schedule& schedule, const RenderOptions& options) {
  if (options.text_columns < 1 || options.text_columns > kMaxColumns) {
    throw ArgumentError(cat("timeline: text_columns is ", options.text_columns,
                            "; it must be from 1 to ", kMaxColumns));
  }
  const Timeline& timeline = schedule.timeline;
  const int columns = options.text_columns;
  const int bands = std::clamp(options.text_bands, 1, kMaxColumns / columns);
  const auto bars = lay_out_bars(schedule, {schedule.makespan, columns * bands});
  const IdTable<Kind, char> letters = choose_letters(timeline.kinds());
  const int margin = widest_resource_label(timeline) + 2;

  std::string text;
  const auto add_line = [&](const std::string& line) {
    poll_interrupt();
    if (!line.empty()) text += line + '\n';
  };

  add_line(printable(options.title));
  for (int band = 0; band < bands; ++band) {
    bars.for_each([&](ResourceId resource, const std::vector<Bar>& own) {
      const std::string name = timeline.label(resource);
      const std::string row = draw_row(own, timeline.tasks(), letters, columns * bands);
      const std::string busy = busy_text(schedule, resource);
      const std::string end = spaces(display_width("  100% busy") - display_width(busy)) + busy;
      add_line(cat(printable(name), spaces(margin - display_width(name)),
                   row.substr(static_cast<size_t>(band) * columns, columns),
                   band + 1 == bands ? end : ""));
    });
    const double time = schedule.makespan / bands;
    if (time > 0) add_line(spaces(margin) + draw_axis(band * time, (band + 1) * time, columns));
  }
  add_line(draw_legend(timeline.kinds(), letters, options));
  add_line(printable(makespan_text(schedule, options)));
  timeline.pools().for_each(
      [&](PoolId pool, const Pool&) { add_line(printable(peak_text(schedule, pool))); });
  add_line(explain_deadlock(schedule));
  return text;
}

}  // namespace tilewright::timeline
