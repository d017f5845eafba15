#include "server/rounds/elastic/median.h"

#include <algorithm>
#include <array>
#include <numeric>

#include "kernels/core/scalar.h"

namespace fanfold::server {
namespace {

// At -O2, GCC vectorizes only loops of a fixed length.
constexpr size_t kRowLength = 64;

template <typename Wide>
void Order(Wide* __restrict low, Wide* __restrict high) {
  for (size_t i = 0; i < kRowLength; ++i) {
    const Wide a = low[i], b = high[i];
    low[i] = b < a ? b : a;
    high[i] = b < a ? a : b;
  }
}

double Middle(double low, double high) { return std::midpoint(low, high); }

int64_t Middle(int64_t low, int64_t high) {
  __extension__ using Wider = __int128;
  return static_cast<int64_t>((Wider{low} + high) / 2);
}

}  // namespace

// Batcher's odd-even merge sort, which merges sorted runs of `width` rows in each pass.
Median::Median(size_t count) {
  for (size_t width = 1; width < count; width *= 2) {
    for (size_t gap = width; gap > 0; gap /= 2) {
      for (size_t low = gap % width; low + gap < count; ++low) {
        const bool starts_pair = (low - gap % width) / gap % 2 == 0;
        if (starts_pair && low / (2 * width) == (low + gap) / (2 * width))
          comparisons_.emplace_back(low, low + gap);
      }
    }
  }
}

template <typename Wide, typename In, typename Out>
void Median::ComputeAs(std::span<const Term> terms, std::span<Out> out) const {
  std::vector<std::array<Wide, kRowLength>> rows(terms.size());
  for (size_t first = 0; first < out.size(); first += kRowLength) {
    const size_t length = std::min(kRowLength, out.size() - first);
    for (size_t row = 0; row < rows.size(); ++row) {
      const In* in = reinterpret_cast<const In*>(terms[row].elements) + first;
      const Wide scale = std::is_integral_v<Wide> ? 1 : static_cast<Wide>(terms[row].scale);
      for (size_t i = 0; i < length; ++i) rows[row][i] = kernels::Convert<Wide>(in[i]) * scale;
    }
    for (const auto& [low, high] : comparisons_) Order(rows[low].data(), rows[high].data());
    const auto &low = rows[(rows.size() - 1) / 2], &high = rows[rows.size() / 2];
    for (size_t i = 0; i < length; ++i)
      out[first + i] = kernels::Convert<Out>(Middle(low[i], high[i]));
  }
}

void Median::Compute(std::span<const Term> terms, DType dtype, const kernels::Tensor& out) const {
  kernels::VisitDType(dtype, [&]<typename In>(In) {
    if constexpr (std::is_integral_v<In>) {
      ComputeAs<int64_t, In>(terms, out.elements<In>());
    } else if (out.dtype == DType::kFloat64) {
      ComputeAs<double, In>(terms, out.elements<double>());
    } else {
      ComputeAs<double, In>(terms, out.elements<float>());
    }
  });
}

}  // namespace fanfold::server
