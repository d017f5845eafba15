#include "client/cli/formats/table.h"

#include <algorithm>

#include "absl/strings/ascii.h"
#include "base/shape.h"
#include "client/cli/formats/cell.h"
#include "client/cli/values/convert.h"
#include "client/cpp/api/print.h"
#include "client/cpp/fail.h"

namespace fanfold::cli {
namespace {

using Cells = std::vector<std::string_view>;

// The delimiter of a table whose columns are set apart by runs of white space.
constexpr char kSpaces = ' ';

std::string_view Trim(std::string_view text) {
  text.remove_prefix(std::min(text.find_first_not_of(" \t"), text.size()));
  return text.substr(0, text.find_last_not_of(" \t") + 1);
}

// The position of the first of `stops` that is outside quotes, or else the text's size.
size_t FindUnquoted(std::string_view text, std::string_view stops) {
  bool quoted = false;
  for (size_t i = 0; i < text.size(); ++i) {
    if (text[i] == '"') quoted = !quoted;
    if (!quoted && stops.find(text[i]) != std::string_view::npos) return i;
  }
  return text.size();
}

struct Line {
  size_t number;
  std::string_view text;
  bool follows_blank;
};

// Leaves out blank lines and comments. A comment starts with "# ", since a cell may start with #,
// as a spreadsheet's errors do in every language. A quoted heading may span several lines.
std::vector<Line> SplitLines(std::string_view text) {
  std::vector<Line> lines;
  bool blank = false;
  for (size_t number = 1; !text.empty(); ++number) {
    const std::string_view start = Trim(text.substr(0, text.find_first_of("\r\n")));
    const bool comment = start == "#" || start.starts_with("# ");
    const std::string_view line =
        text.substr(0, comment ? text.find_first_of("\r\n") : FindUnquoted(text, "\r\n"));
    if (!comment && !Trim(line).empty()) lines.push_back({number, line, blank});
    blank = start.empty();
    number += std::ranges::count(line, '\n');
    text.remove_prefix(line.size());
    text.remove_prefix(text.starts_with("\r\n") ? 2 : text.empty() ? 0 : 1);
  }
  return lines;
}

bool StartsAsText(std::string_view text) {
  const size_t first = text.find_first_not_of(" \"");
  return first != std::string_view::npos &&
         (absl::ascii_isalpha(text[first]) || text[first] == '_' || (text[first] & 0x80) != 0);
}

// Titles and headings are ignored, since they may hold any punctuation. A comma is tried last,
// since beside another delimiter it is a decimal mark.
char FindDelimiter(const std::vector<Line>& lines) {
  const auto appears = [&](char mark) {
    return std::ranges::any_of(lines, [&](const Line& line) {
      if ((StartsAsText(line.text) || line.text.starts_with('#')) && &line != &lines.back())
        return false;
      const std::string_view text = Trim(line.text);
      const size_t at = FindUnquoted(text, {&mark, 1});
      return at < text.size() && (mark != '\t' || text[at - 1] != ',');
    });
  };
  for (const char mark : {';', '|', '\t', ','}) {
    if (appears(mark)) return mark;
  }
  return kSpaces;
}

// Leaves out empty cells at the end.
Cells SplitCells(std::string_view line, char delimiter) {
  Cells cells;
  while (!Trim(line).empty()) {
    if (delimiter == kSpaces) line = Trim(line);
    const size_t end = FindUnquoted(line, {&delimiter, 1});
    std::string_view cell = Trim(line.substr(0, end));
    if (cell.size() >= 2 && cell.starts_with('"') && cell.ends_with('"')) {
      cell = Trim(cell.substr(1, cell.size() - 2));
    }
    cells.push_back(cell);
    line.remove_prefix(std::min(end + 1, line.size()));
  }
  while (!cells.empty() && cells.back().empty()) cells.pop_back();
  return cells;
}

// Whether the cells are 0, 1, 2, ..., which is what pandas calls columns that have no names.
bool CountsFromZero(std::span<const std::string_view> cells) {
  for (size_t i = 0; i < cells.size(); ++i) {
    if (cells[i] != std::to_string(i)) return false;
  }
  return !cells.empty();
}

// A line with a number or a missing value is data, so that a typing mistake is not skipped.
bool IsHeading(const Cells& cells) {
  if (cells[0].empty() && CountsFromZero(std::span(cells).subspan(1))) return true;
  const auto is_text = [](std::string_view cell) {
    return StartsAsText(cell) ||
           (cell.starts_with('#') && std::ranges::any_of(cell, absl::ascii_islower));
  };
  return std::ranges::any_of(cells, is_text) &&
         std::ranges::none_of(cells, [](std::string_view cell) {
           return MarksMissingValue(cell) || ReadCell(cell).any();
         });
}

class TableReader {
 public:
  explicit TableReader(std::string_view text) : lines_(SplitLines(text)) {
    // Excel names the delimiter in a first line such as "sep=;".
    if (!lines_.empty() && lines_[0].text.size() == 5 && lines_[0].text.starts_with("sep=")) {
      delimiter_ = lines_[0].text.back();
      lines_.erase(lines_.begin());
    } else {
      delimiter_ = FindDelimiter(lines_);
    }
  }

  FileContents Read() {
    DropHeadings();
    DropEmptyRows();
    if (lines_.empty()) internal::FailInvalid("it holds no numbers");
    FindColumns();
    ForEachCell([&](std::string_view cell) { NoteDecimalMark(cell); });
    const auto reading = UsesDecimalComma() ? &CellReadings::with_comma : &CellReadings::with_point;
    PlainBuilder numbers;
    ForEachCell([&](std::string_view cell) { numbers.Add(*(ReadCell(cell).*reading)); });

    Shape shape = {std::ssize(lines_), static_cast<int64_t>(width_ - first_column_)};
    std::erase(shape, 1);
    const auto plain = std::make_shared<const Plain>(numbers.ToPlain(shape));
    CheckHeading(*plain);
    return {.entries = {{"0", [plain] { return *plain; }}}, .notes = std::move(notes_)};
  }

 private:
  // In a single column, pandas saves a missing value as "".
  bool IsEmptyRow(const Line& line) const {
    return Trim(line.text) != R"("")" && SplitCells(line.text, delimiter_).empty();
  }

  void DropHeadings() {
    auto line = lines_.begin();
    for (; line != lines_.end(); ++line) {
      Cells cells = SplitCells(line->text, delimiter_);
      if (IsEmptyRow(*line)) continue;
      if (cells.empty() || !IsHeading(cells)) break;
      heading_ = std::move(cells);
    }
    lines_.erase(lines_.begin(), line);
  }

  // A spreadsheet saves an empty row as its delimiters, and pandas saves a row of NaNs so too.
  void DropEmptyRows() {
    const auto is_empty = [&](const Line& line) { return IsEmptyRow(line); };
    while (!lines_.empty() && is_empty(lines_.back())) lines_.pop_back();
    if (const auto first = std::ranges::find_if(lines_, is_empty); first != lines_.end()) {
      notes_.push_back(
          base::Cat("rows whose cells are all empty are skipped, from line ", first->number));
      std::erase_if(lines_, is_empty);
    }
  }

  void FindColumns() {
    // A heading's columns count, so that a last column of missing values is not lost.
    width_ = delimiter_ == kSpaces || heading_.empty() ? 1 : heading_.size();
    first_column_ = SIZE_MAX;
    for (const Line& line : lines_) {
      const Cells cells = SplitCells(line.text, delimiter_);
      width_ = std::max(width_, cells.size());
      const auto filled = std::ranges::find_if_not(cells, &std::string_view::empty);
      first_column_ = std::min<size_t>(first_column_, filled - cells.begin());
    }
    if (width_ == 1) NoteGap();
    if (HasRowNamesOfR()) heading_.insert(heading_.begin(), "");
    if (heading_.size() != width_) return;
    if (!heading_[0].empty()) {
      first_column_ = 0;
    } else if (first_column_ == 0) {
      notes_.emplace_back("the first column has no heading, and is skipped as the rows' labels");
      first_column_ = 1;
    }
  }

  // In a single column, a spreadsheet saves an empty cell as a blank line.
  void NoteGap() {
    const auto after = std::ranges::find_if(lines_.begin() + 1, lines_.end(), &Line::follows_blank);
    if (after != lines_.end())
      notes_.push_back(
          base::Cat("blank lines are skipped, from the one before line ", after->number));
  }

  // R's write.table quotes the rows' names and not the numbers, and gives the names no heading.
  bool HasRowNamesOfR() const {
    return heading_.size() + 1 == width_ && !heading_.empty() &&
           std::ranges::all_of(lines_, [](const Line& line) {
             return line.text.starts_with('"') && std::ranges::count(line.text, '"') == 2;
           });
  }

  // If `visit` throws, the cell's line and column are added to the message.
  template <typename Visit>
  void ForEachCell(Visit visit) {
    for (const Line& line : lines_) {
      const Cells cells = SplitCells(line.text, delimiter_);
      for (size_t column = first_column_; column < width_; ++column) {
        place_ = {line.number, column + 1, column < cells.size() ? cells[column] : ""};
        try {
          visit(place_.cell);
        } catch (const Error& error) {
          internal::FailInvalid(place_.Describe(), ": ", error.what());
        }
      }
    }
  }

  // Notes what the cell tells of the decimal mark.
  void NoteDecimalMark(std::string_view cell) {
    if (cell.empty()) internal::FailInvalid("the value is missing; write nan if that is meant");
    const CellReadings readings = ReadCell(cell);
    if (!readings.any()) {
      internal::FailInvalid(base::Quote(cell), " is not a number",
                            cell.starts_with('#') ? "; a comment starts with # and a space" : "");
    }
    if (!readings.with_comma && !needs_point_) needs_point_ = place_;
    if (!readings.with_point && !needs_comma_) needs_comma_ = place_;
    if (!readings.with_point || !readings.with_comma) return;
    if (!doubtful_point_ && cell.find('.') != std::string_view::npos) doubtful_point_ = place_;
    if (!doubtful_comma_ && cell.find(',') != std::string_view::npos) doubtful_comma_ = place_;
  }

  // If no cell shows which decimal mark the table uses, the one that usually goes with its
  // delimiter is assumed. A cell with the other mark is then ambiguous.
  bool UsesDecimalComma() const {
    if (needs_point_ && needs_comma_) {
      internal::FailInvalid("it mixes decimal marks: ", base::Quote(needs_point_->cell), " at ",
                            needs_point_->Describe(), ", and ", base::Quote(needs_comma_->cell),
                            " at ", needs_comma_->Describe());
    }
    if (needs_point_ || needs_comma_) return needs_comma_.has_value();
    const bool comma = delimiter_ == ';';
    if (const std::optional<Place>& doubt = comma ? doubtful_point_ : doubtful_comma_) {
      internal::FailInvalid(doubt->Describe(), ": ", base::Quote(doubt->cell),
                            " is ambiguous, as its mark may be a decimal one or separate thousands;"
                            " save the file with commas between the cells, and plain numbers");
    }
    return comma;
  }

  void CheckHeading(const Plain& plain) {
    if (delimiter_ == ',' && heading_.size() == 1 && first_column_ == 0 && width_ == 2 &&
        std::holds_alternative<std::vector<int64_t>>(plain.values)) {
      internal::FailInvalid("it has one heading over lines such as ", base::Quote(lines_[0].text),
                            ", which may be two integers or have a decimal comma; write a heading"
                            " for each column, or decimal points");
    }
    if (heading_.empty() && lines_.size() > 1 &&
        std::holds_alternative<std::vector<double>>(plain.values) &&
        CountsFromZero(SplitCells(lines_[0].text, delimiter_))) {
      notes_.push_back(base::Cat("line ", lines_[0].number, " is read as data; if it is pandas' ",
                                 "header, save the file with header=False"));
    }
  }

  struct Place {
    std::string Describe() const { return base::Cat("line ", line, ", column ", column); }

    size_t line = 0;
    size_t column = 0;
    std::string_view cell;
  };

  std::vector<Line> lines_;
  char delimiter_;
  // The last line of text above the numbers.
  Cells heading_;
  // The numbers lie in the columns from the first of these up to the second.
  size_t first_column_ = 0;
  size_t width_ = 0;
  Place place_;
  // The first cell that only one decimal mark explains, and the first whose mark could be either.
  std::optional<Place> needs_point_, needs_comma_, doubtful_point_, doubtful_comma_;
  std::vector<std::string> notes_;
};

}  // namespace

FileContents ReadTable(std::string_view text) { return TableReader(text).Read(); }

std::string FormatTable(const Tensor& tensor, char delimiter) {
  const Shape& shape = tensor.shape();
  if (shape.size() > 2) {
    internal::FailInvalid("a table has at most two axes, and the result has shape ",
                          base::FormatShape(shape), "; use .npy, .npz, .safetensors or .json");
  }
  const int64_t width = shape.size() == 2 ? shape[1] : 1;
  // numpy.loadtxt reads no true or false.
  const Tensor numbers = tensor.dtype() == DType::kBool ? Convert(tensor, DType::kUInt8) : tensor;
  std::string text;
  for (int64_t i = 0; i < numbers.size(); ++i) {
    text += internal::FormatElement(numbers, i);
    text += (i + 1) % width == 0 ? '\n' : delimiter;
  }
  return text;
}

}  // namespace fanfold::cli
