#include "kernels/cpu/matmul/matmul_phases.h"

#include <algorithm>

#include "kernels/common/arithmetic.h"
#include "kernels/common/heap_bytes.h"
#include "kernels/cpu/matmul/gemm.h"
#include "kernels/cpu/matmul/gemv.h"

namespace fanfold::kernels::cpu {
namespace {

void MultiplyIntegers(const Gemm<int64_t>& g) {
  for (int64_t i = 0; i < g.m; ++i) {
    if (!g.accumulate) std::fill_n(g.c + i * g.c_row, g.n, 0);
    for (int64_t p = 0; p < g.k; ++p) {
      const auto a = AsUnsigned(g.a[i * g.a_row + p * g.a_column]);
      for (int64_t j = 0; j < g.n; ++j)
        g.c[i * g.c_row + j] += a * g.b[p * g.b_row + j * g.b_column];
    }
  }
}

// Rewrites [B,M,K] times one shared [K,N] as [B*M,K] times [K,N], where the strides allow.
MatmulKernel MergeBatchIntoRows(MatmulKernel kernel) {
  Shape& a = kernel.a.strides;
  Shape& b = kernel.b.strides;
  while (!kernel.batch.empty() && b.end()[-3] == 0 &&
         (kernel.m == 1 || a.end()[-3] == kernel.m * a.end()[-2])) {
    a.erase(kernel.m == 1 ? a.end() - 2 : a.end() - 3);
    b.erase(b.end() - 3);
    kernel.m *= kernel.batch.back();
    kernel.batch.pop_back();
  }
  return kernel;
}

template <typename T>
class MatmulPhase final : public Phase {
 public:
  MatmulPhase(MatmulKernel kernel, void (*multiply)(const Gemm<T>&))
      : kernel_(std::move(kernel)), multiply_(multiply) {
    const auto [m, n, k] = std::tie(kernel_.m, kernel_.n, kernel_.k);
    const int64_t matrices = ElementCount(kernel_.batch);
    cost = static_cast<double>(matrices) *
           (kCallCost + (m + 8.0) * (n + 8.0) * k * (std::is_integral_v<T> ? 8 : 0.4));
    // Each block packs its own operands, so small blocks are made only while tasks are scarce.
    rows_ = m;
    columns_ = n;
    const auto blocks = [&] {
      return matrices * CeilDiv(kernel_.m, rows_) * CeilDiv(kernel_.n, columns_);
    };
    while (true) {
      const int64_t longest = std::max(rows_, columns_);
      const bool scarce =
          cost / blocks() > kInlineCost &&
          (blocks() < 2 ? longest >= 64
                        : blocks() < 64 && longest > 384 && rows_ * columns_ > 256 * 512);
      if (longest <= kGemmBlock && !scarce) break;
      if (rows_ >= columns_) {
        rows_ = RoundUp(CeilDiv(rows_, 2), 2);
      } else {
        columns_ = RoundUp(CeilDiv(columns_, 2), columns_ > 128 ? 64 : 16);
      }
    }
    blocks_ = blocks();
    blocks_per_task_ = std::max<int64_t>(1, static_cast<int64_t>(kInlineCost / (cost / blocks_)));
    tasks = CeilDiv(blocks_, blocks_per_task_);
    // A pass takes whole steps along k, so passes change no bit.
    depth_ = CeilDiv(k, CeilDiv(k, kGemmDepth));
    const auto steps = static_cast<double>(CeilDiv(k, depth_));
    pass_depth_ = depth_ * static_cast<int64_t>(
                               std::clamp(kMaxTaskCost / (cost / blocks_) * steps, 1.0, steps));
    passes = CeilDiv(k, pass_depth_);
    owned_bytes = HeapBytes(kernel_);
  }

  std::optional<Fault> Run(int64_t pass, int64_t task, const Launch& launch) const override {
    const int64_t end = std::min(blocks_, (task + 1) * blocks_per_task_);
    for (int64_t block = task * blocks_per_task_; block < end; ++block)
      RunBlock(pass, block, launch);
    return std::nullopt;
  }

 private:
  static constexpr double kCallCost = 2048;

  void RunBlock(int64_t pass, int64_t block, const Launch& launch) const {
    const auto& [batch, m, n, k, a, b, c] = kernel_;
    const int64_t across = CeilDiv(n, columns_);
    const int64_t down = CeilDiv(m, rows_);
    const int64_t column = block % across * columns_;
    const int64_t row = block / across % down * rows_;
    const int64_t matrix = block / across / down;
    const int64_t rows = std::min(rows_, m - row);
    const int64_t columns = std::min(columns_, n - column);
    const auto* left =
        launch.At<const T>(a) + OffsetOf(matrix, batch, a.strides) + row * a.strides.end()[-2];
    const auto* right =
        launch.At<const T>(b) + OffsetOf(matrix, batch, b.strides) + column * b.strides.back();
    T* out = launch.At<T>(c) + (matrix * m + row) * n + column;
    auto* workspace = reinterpret_cast<T*>(ThreadWorkspace(kGemmWorkspace * sizeof(T)));
    for (int64_t p = pass * pass_depth_; p < std::min(k, (pass + 1) * pass_depth_); p += depth_) {
      const Gemm<T> g{rows,
                      columns,
                      std::min(depth_, k - p),
                      left + p * a.strides.back(),
                      a.strides.end()[-2],
                      a.strides.back(),
                      right + p * b.strides.end()[-2],
                      b.strides.end()[-2],
                      b.strides.back(),
                      out,
                      n,
                      p > 0,
                      workspace};
      multiply_(g);
    }
  }

  MatmulKernel kernel_;
  void (*const multiply_)(const Gemm<T>&);
  int64_t rows_ = 0, columns_ = 0;  // Of a block.
  int64_t blocks_ = 0, blocks_per_task_ = 1;
  // The lengths along k of one call to `multiply_`, and of one pass.
  int64_t depth_ = 0, pass_depth_ = 0;
};

// A product whose result is one column. Each task computes a block of that column.
template <typename T>
class GemvPhase final : public Phase {
 public:
  GemvPhase(MatmulKernel kernel, void (*multiply)(const Gemv<T>&))
      : kernel_(std::move(kernel)), multiply_(multiply) {
    const int64_t matrices = ElementCount(kernel_.batch);
    cost = static_cast<double>(matrices) * kernel_.m * (kernel_.k + 16.0) * sizeof(T) / 4;
    // If the columns are contiguous, a block's height is the length of each read, so it must be
    // large.
    const int64_t cheap = std::max<int64_t>(16, kInlineCost / 2 / (kernel_.k + 16));
    const int64_t long_runs = std::clamp<int64_t>(CeilDiv(kernel_.m, 2), 256, 2048);
    const int64_t rows = kernel_.a.strides.back() == 1 ? cheap : long_runs;
    rows_ = RoundUp(CeilDiv(kernel_.m, CeilDiv(kernel_.m, rows)), 16);
    tasks = matrices * CeilDiv(kernel_.m, rows_);
    pass_depth_ = kMaxTaskCost / std::min(rows_, kernel_.m);
    passes = CeilDiv(kernel_.k, pass_depth_);
    owned_bytes = HeapBytes(kernel_);
  }

  std::optional<Fault> Run(int64_t pass, int64_t task, const Launch& launch) const override {
    const auto& [batch, m, n, k, a, x, y] = kernel_;
    const int64_t matrix = task / CeilDiv(m, rows_);
    const int64_t row = task % CeilDiv(m, rows_) * rows_;
    const auto at = [&, &batch = batch](const Access& operand) {
      return launch.At<const T>(operand) + OffsetOf(matrix, batch, operand.strides);
    };
    const int64_t rows = std::min(rows_, m - row), p = pass * pass_depth_;
    T* out = launch.At<T>(y) + matrix * m + row;
    T* part = pass == 0 ? out : reinterpret_cast<T*>(ThreadWorkspace(rows * sizeof(T)));
    multiply_({rows, std::min(pass_depth_, k - p),
               at(a) + row * a.strides.end()[-2] + p * a.strides.back(), a.strides.end()[-2],
               a.strides.back(), at(x) + p, part});
    for (int64_t i = 0; i < rows && pass > 0; ++i) out[i] += part[i];
    return std::nullopt;
  }

 private:
  const MatmulKernel kernel_;
  void (*const multiply_)(const Gemv<T>&);
  int64_t rows_ = 0;  // Of a block.
  int64_t pass_depth_ = 0;
};

// Returns the product as a matrix times a column, if GemvPhase can run it. A result of one row has
// the same layout in memory as one column, so such a product is transposed.
std::optional<MatmulKernel> AsMatrixByVector(MatmulKernel kernel) {
  if (kernel.n != 1) {
    std::swap(kernel.m, kernel.n);
    std::swap(kernel.a, kernel.b);
    for (Shape* strides : {&kernel.a.strides, &kernel.b.strides})
      std::swap(strides->back(), strides->end()[-2]);
  }
  const Shape& a = kernel.a.strides;
  if (kernel.n != 1 || kernel.b.strides.end()[-2] != 1 || (a.back() != 1 && a.end()[-2] != 1))
    return std::nullopt;
  return kernel;
}

template <typename T>
std::unique_ptr<Phase> FloatPhase(const MatmulKernel& kernel, void (*gemm)(const Gemm<T>&),
                                  void (*gemv)(const Gemv<T>&)) {
  if (std::optional<MatmulKernel> narrow = AsMatrixByVector(kernel))
    return std::make_unique<GemvPhase<T>>(*std::move(narrow), gemv);
  return std::make_unique<MatmulPhase<T>>(kernel, gemm);
}

}  // namespace

void AppendPhases(const MatmulKernel& kernel, Phases& phases) {
  const MatmulKernel merged = MergeBatchIntoRows(kernel);
  if (kernel.a.dtype == DType::kFloat32) {
    phases.push_back(FloatPhase(merged, ChooseGemm().f32, ChooseGemv().f32));
  } else if (kernel.a.dtype == DType::kFloat64) {
    phases.push_back(FloatPhase(merged, ChooseGemm().f64, ChooseGemv().f64));
  } else {
    phases.push_back(std::make_unique<MatmulPhase<int64_t>>(merged, MultiplyIntegers));
  }
}

}  // namespace fanfold::kernels::cpu
