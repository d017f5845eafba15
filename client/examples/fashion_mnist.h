// Reads Fashion-MNIST's gzipped IDX files.

#ifndef FANFOLD_CLIENT_EXAMPLES_FASHION_MNIST_H_
#define FANFOLD_CLIENT_EXAMPLES_FASHION_MNIST_H_

#include <arpa/inet.h>
#include <fanfold/tensor.h>
#include <zlib.h>

#include <algorithm>
#include <memory>
#include <stdexcept>
#include <string>
#include <vector>

namespace fashion_mnist {

inline constexpr int64_t kPixels = 784;
inline constexpr int64_t kClasses = 10;
inline constexpr char kDebianDirectory[] = "/usr/share/datasets/fashion-mnist";

struct Set {
  fanfold::Tensor images;  // uint8 [n, kPixels]
  fanfold::Tensor labels;  // int32 [n]
};

// The bytes of a file whose items are each of `item_shape`.
inline std::vector<uint8_t> ReadIdx(const std::string& path,
                                    const std::vector<uint32_t>& item_shape) {
  constexpr uint32_t kMostItems = 1'000'000;
  const std::unique_ptr<gzFile_s, decltype(&gzclose)> file(gzopen(path.c_str(), "rb"), gzclose);
  if (file == nullptr) {
    throw std::runtime_error("cannot open " + path +
                             "; install Debian's dataset-fashion-mnist, or pass --data DIR");
  }
  const auto require = [&](bool condition) {
    if (!condition) throw std::runtime_error(path + " is damaged, or is not Fashion-MNIST");
  };
  const auto next = [&] {
    uint32_t word = 0;
    require(gzread(file.get(), &word, sizeof(word)) == sizeof(word));
    return ntohl(word);
  };
  require(next() == 0x0801 + item_shape.size());
  size_t size = next();
  require(size <= kMostItems);
  for (const uint32_t extent : item_shape) {
    require(next() == extent);
    size *= extent;
  }
  std::vector<uint8_t> bytes(size);
  require(gzread(file.get(), bytes.data(), size) == size);
  return bytes;
}

// `part` is "train" or "t10k".
inline Set Load(const std::string& directory, const std::string& part) {
  const std::string prefix = directory + "/" + part;
  const std::vector<uint8_t> labels = ReadIdx(prefix + "-labels-idx1-ubyte.gz", {});
  const int64_t count = std::ssize(labels);
  return {{{count, kPixels}, ReadIdx(prefix + "-images-idx3-ubyte.gz", {28, 28})},
          {{count}, std::vector<int32_t>(labels.begin(), labels.end())}};
}

}  // namespace fashion_mnist

#endif  // FANFOLD_CLIENT_EXAMPLES_FASHION_MNIST_H_
