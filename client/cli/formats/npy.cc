#include "client/cli/formats/npy.h"

#include <algorithm>
#include <array>
#include <charconv>
#include <optional>

#include "absl/strings/str_join.h"
#include "base/shape.h"
#include "client/cli/values/convert.h"
#include "client/cli/values/scanner.h"
#include "client/cpp/fail.h"

namespace fanfold::cli {
namespace {

using internal::FailInvalid;

constexpr std::string_view kMagic = "\x93NUMPY";

struct NpyType {
  std::string_view code;
  DType dtype;
};

constexpr auto kNpyTypes = std::to_array<NpyType>({{"f4", DType::kFloat32},
                                                   {"f8", DType::kFloat64},
                                                   {"f2", DType::kFloat16},
                                                   {"i1", DType::kInt8},
                                                   {"u1", DType::kUInt8},
                                                   {"i4", DType::kInt32},
                                                   {"i8", DType::kInt64},
                                                   {"b1", DType::kBool}});

struct Header {
  std::optional<std::string_view> descr;
  std::optional<bool> fortran_order;
  std::optional<Shape> shape;
};

void RequireHeader(bool condition) {
  if (!condition) FailInvalid("the .npy header is damaged");
}

std::string_view TakeString(Scanner& scanner) {
  const std::string_view quote = scanner.Rest().starts_with('"') ? "\"" : "'";
  RequireHeader(scanner.Take(quote));
  const std::string_view text = scanner.TakeUntil(quote);
  RequireHeader(scanner.Take(quote));
  return text;
}

Shape TakeShape(Scanner& scanner) {
  RequireHeader(scanner.Take("("));
  Shape shape;
  while (!scanner.Take(")")) {
    if (shape.size() == base::kMaxRank)
      FailInvalid("the rank is over the limit of ", base::kMaxRank);
    // Python 2 wrote sizes such as 3L.
    const std::string_view digits = scanner.TakeUntil("L,) ");
    const char* end = digits.data() + digits.size();
    const auto parsed = std::from_chars(digits.data(), end, shape.emplace_back());
    RequireHeader(parsed.ec == std::errc() && parsed.ptr == end);
    scanner.Take("L");
    RequireHeader(scanner.Take(",") || scanner.Rest().starts_with(')'));
  }
  return shape;
}

// The header is a Python dict with three keys.
Header ParseHeader(std::string_view text) {
  Scanner scanner(text);
  Header header;
  RequireHeader(scanner.Take("{"));
  while (!scanner.Take("}")) {
    const std::string_view key = TakeString(scanner);
    RequireHeader(scanner.Take(":"));
    if (key == "descr") {
      if (scanner.Take("[")) FailInvalid("it holds a structured array; save each field by itself");
      header.descr = TakeString(scanner);
    } else if (key == "fortran_order") {
      header.fortran_order = scanner.Take("True");
      RequireHeader(*header.fortran_order || scanner.Take("False"));
    } else {
      RequireHeader(key == "shape");
      header.shape = TakeShape(scanner);
    }
    RequireHeader(scanner.Take(",") || scanner.Rest().starts_with('}'));
  }
  RequireHeader(header.descr && header.fortran_order && header.shape && scanner.Rest().empty());
  return header;
}

// How a file's elements are stored.
struct NpyElements {
  DType dtype;
  // If set, `dtype` only carries the bits.
  std::optional<ForeignInteger> foreign = {};
};

NpyElements ParseDescr(std::string_view descr) {
  std::string_view code = descr;
  if (code.find_first_of("<>|=") == 0) code.remove_prefix(1);
  const auto* type = std::ranges::find(kNpyTypes, code, &NpyType::code);
  if (type != kNpyTypes.end()) return {type->dtype};
  if (code == "V2" || code == "bfloat16") return {DType::kBFloat16};
  for (const auto& [name, foreign] : {std::pair{"i2", ForeignInteger::kInt16},
                                      {"u2", ForeignInteger::kUInt16},
                                      {"u4", ForeignInteger::kUInt32},
                                      {"u8", ForeignInteger::kUInt64}}) {
    if (code == name) return {StorageDTypeOf(foreign), foreign};
  }
  if (code.starts_with('O')) FailInvalid("it holds pickled Python objects, not numbers");
  FailInvalid("its dtype ", base::Quote(descr),
              " is not supported; convert it with astype to "
              "float16, float32, float64, an integer type or bool");
}

// Splits off the header, and leaves the elements in `file`.
std::string_view TakeHeader(std::string_view& file) {
  if (file.empty()) FailInvalid("the file is empty");
  if (!kMagic.starts_with(file.substr(0, kMagic.size()))) FailInvalid("it is not a .npy file");
  const auto take = [&](size_t count) {
    if (count > file.size()) FailInvalid("the file is truncated inside its header");
    const std::string_view taken = file.substr(0, count);
    file.remove_prefix(count);
    return taken;
  };
  const int major = static_cast<uint8_t>(take(kMagic.size() + 2)[kMagic.size()]);
  if (major < 1 || major > 3) FailInvalid("its .npy format is ", major, ", and 1 to 3 are known");
  uint32_t length = 0;
  take(major == 1 ? 2 : 4).copy(reinterpret_cast<char*>(&length), sizeof(length));
  return take(length);
}

// `source` has the tensor's elements with the first axis varying fastest.
void CopyFromFortranOrder(const char* source, const Tensor& tensor) {
  const Shape& shape = tensor.shape();
  const int64_t width = ElementBytes(tensor.dtype());
  Shape strides(shape.size(), width);
  for (size_t axis = 1; axis < shape.size(); ++axis) {
    strides[axis] = strides[axis - 1] * shape[axis - 1];
  }
  Shape index(shape.size());
  const std::span<std::byte> bytes = tensor.bytes();
  int64_t offset = 0;
  for (int64_t i = 0; i < tensor.size(); ++i) {
    std::memcpy(&bytes[i * width], source + offset, width);
    for (size_t axis = shape.size(); axis-- > 0;) {
      offset += strides[axis];
      if (++index[axis] < shape[axis]) break;
      offset -= strides[axis] * std::exchange(index[axis], 0);
    }
  }
}

// Takes the header off `start`, and checks it against the file's size.
std::pair<Header, NpyElements> TakeCheckedHeader(std::string_view& start, uint64_t file_bytes) {
  const uint64_t unseen = file_bytes - start.size();
  const Header header = ParseHeader(TakeHeader(start));
  const NpyElements elements = ParseDescr(*header.descr);
  const uint64_t needed = internal::OrThrow(base::CheckedByteCount(elements.dtype, *header.shape));
  const uint64_t present = start.size() + unseen;
  if (present != needed) {
    FailInvalid(present < needed ? "the file is truncated" : "the file holds more than one array",
                ": ", base::Quote(*header.descr), " ", base::FormatShape(*header.shape), " takes ",
                needed, " bytes, and it has ", present);
  }
  return {header, elements};
}

}  // namespace

Tensor ParseNpy(std::string_view file, std::shared_ptr<const void> owner) {
  const auto [header, elements] = TakeCheckedHeader(file, file.size());
  Tensor tensor = Tensor::Wrap(elements.dtype, *header.shape, file.data(), std::move(owner));
  const bool big_endian = header.descr->starts_with('>');
  if (big_endian || *header.fortran_order) tensor = tensor.Clone();
  if (*header.fortran_order) CopyFromFortranOrder(file.data(), tensor);
  const std::span<std::byte> bytes = tensor.bytes();
  const int64_t width = ElementBytes(elements.dtype);
  for (size_t i = 0; big_endian && i < bytes.size(); i += width) {
    std::ranges::reverse(bytes.subspan(i, width));
  }
  return elements.foreign ? Widen(tensor, *elements.foreign) : tensor;
}

void CheckNpy(std::string_view start, uint64_t file_bytes) { TakeCheckedHeader(start, file_bytes); }

std::string NpyHeader(const Tensor& tensor) {
  const auto* type = std::ranges::find(kNpyTypes, tensor.dtype(), &NpyType::dtype);
  if (type == kNpyTypes.end()) FailInvalid(".npy has no ", DTypeName(tensor.dtype()));
  std::string text =
      base::Cat("{'descr': '", ElementBytes(tensor.dtype()) == 1 ? "|" : "<", type->code,
                "', 'fortran_order': False, 'shape': (", absl::StrJoin(tensor.shape(), ", "),
                tensor.shape().size() == 1 ? ",), }" : "), }");
  // The elements start at a multiple of 64 bytes.
  const size_t prefix = kMagic.size() + 4;
  text.append(63 - (prefix + text.size()) % 64, ' ').push_back('\n');
  const std::array<char, 4> version_and_length = {1, 0, static_cast<char>(text.size() & 0xFF),
                                                  static_cast<char>(text.size() >> 8)};
  return base::Cat(kMagic, std::string_view(version_and_length.data(), 4), text);
}

}  // namespace fanfold::cli
