// NVRTC compiles the kernels of every op for cards from the T4 to the B200, into the code that is
// meant.

#include "kernels/cuda/codegen/nvrtc.h"

#include <gmock/gmock.h>

#include <atomic>
#include <map>
#include <thread>

#include "absl/strings/match.h"
#include "absl/strings/str_split.h"
#include "tests/kernels/cuda/launches.h"
#include "tests/kernels/reference/model.h"

namespace fanfold::kernels::test {
namespace {

using testing::HasSubstr;
using testing::Not;

class Nvrtc : public testing::Test {
 protected:
  void Add(const std::string& name, const Request& request,
           const cuda::LowerOptions& options = {.min_packed_elements = 0}) {
    for (const cuda::KernelLaunch& launch : LaunchesOf(request, options))
      names_.try_emplace(launch.source, name);
  }

  void ExpectAllCompileCleanly() {
    ASSERT_FALSE(names_.empty());
    const std::vector<std::pair<std::string, std::string>> jobs(names_.begin(), names_.end());
    std::atomic<size_t> taken = 0;
    std::vector<std::jthread> workers(std::clamp(std::thread::hardware_concurrency(), 1U, 8U));
    for (std::jthread& worker : workers) {
      worker = std::jthread([&] {
        for (size_t i = taken++; i < jobs.size(); i = taken++) {
          SCOPED_TRACE(jobs[i].second + "\n" + jobs[i].first);
          for (int architecture : {75, 80, 89, 90, 100}) ExpectClean(jobs[i].first, architecture);
        }
      });
    }
  }

  static void ExpectClean(const std::string& source, int architecture) {
    const absl::StatusOr<cuda::Compilation> compiled = cuda::CompileSource(source, architecture);
    ASSERT_TRUE(compiled.ok()) << compiled.status();
    SCOPED_TRACE(architecture);
    // CUDA's sin and cos keep an array on the stack, for huge arguments.
    const bool has_array =
        absl::StrContains(source, "std::sin") || absl::StrContains(source, "std::cos");
    EXPECT_THAT(compiled->log,
                testing::ContainsRegex(std::string("properties for fanfold_kernel\n[^\n]* ") +
                                       (has_array ? "" : "0 ") + "bytes stack frame"));
    EXPECT_EQ(cuda::SpilledBytes(compiled->log), 0) << compiled->log;
    EXPECT_THAT(compiled->log, Not(HasSubstr("warning")));
    EXPECT_FALSE(
        testing::Value(compiled->ptx, testing::ContainsRegex("\\s(atom|red)\\.[a-z.]*f[136]")));
    EXPECT_TRUE(compiled->cubin.starts_with("\177ELF"));
  }

  static std::string PtxOf(const Request& request) {
    return OrThrow(cuda::CompileSource(LaunchesOf(request).at(0).source, 90)).ptx;
  }

 private:
  std::map<std::string, std::string> names_;  // By source.
};

// A longer run, as property.h describes, draws more dtypes and layouts for each op.
TEST_F(Nvrtc, CompilesEveryOpAndGradientWithoutSpills) {
  for (const OpModel& model : AllModels()) {
    CheckProperty(1, [&] {
      std::vector<DType> dtypes;
      for (DType dtype : kAllDTypes) {
        if (model.Accepts(dtype) &&
            (IsFloat(dtype) || !model.differentiable || !model.Accepts(kF32)))
          dtypes.push_back(dtype);
      }
      const OpCase use = model.draw({PickFrom(dtypes), Style::kCoarse, 2 * kSmallBudget});
      const Array y = use.reference(use.operands)[0];
      Request r;
      const Names results = AddCase(r, model.name, use);
      r.Output(results);
      if (model.differentiable && IsFloat(y.dtype)) {
        Names xs;
        for (const Input& input : r.inputs) xs.push_back(input.name);
        r.Output(r.Grad(results[0], xs, r.Declared(y.shape, y.dtype)));
      }
      Add(model.name, r);
    });
  }
  ExpectAllCompileCleanly();
}

TEST_F(Nvrtc, CompilesRowKernelsOfEveryWidthWithoutSpills) {
  for (const int64_t width : {8, 1024, 50'257}) {
    Request r;
    const Names operands = {r.Declared({4096, width}), r.Declared({width}), r.Declared({width})};
    const Name y = r.Op("softmax", {r.Op("layer_norm", operands)});
    Add("rows", r.Output({y}).Output(r.Grad(y, operands, r.Declared({4096, width}))), {});
  }
  ExpectAllCompileCleanly();
}

TEST_F(Nvrtc, CompilesThePrimitivesInEveryDTypeWithoutSpills) {
  for (DType dtype : kAllDTypes) {
    Request r;
    const Names xy = {r.Declared({999}, dtype), r.Declared({999}, dtype)};
    for (DType to : kAllDTypes) r.Output({r.Op("cast", {xy[0]}, {DTypeAttribute(to)})});
    r.Output({r.Op("max", {xy[1]})});
    if (dtype != kBool) {
      for (const char* op : {"sub", "div", "floor_div", "floor_mod", "pow", "minimum", "less"})
        r.Output({r.Op(op, xy)});
      r.Output({r.Op("sum", {r.Op("abs", {xy[1]})})});
    }
    Add(std::string(DTypeName(dtype)), r);
  }
  ExpectAllCompileCleanly();
}

TEST_F(Nvrtc, CompilesTheLargestKernelsWithoutSpills) {
  const cuda::LowerOptions huge = {.max_narrow_index = 0};
  for (DType dtype : {kF64, kBF16}) {
    Request inputs;
    Request sums;
    Names addends;
    const Name x = sums.Declared({4'096, 1'024}, dtype);
    for (int i = 0; i < 48; ++i) addends.push_back(inputs.Declared({1 << 20}, dtype));
    for (int i = 0; i < 24; ++i) {
      const Name product = sums.Op("mul", {x, sums.Declared({4'096, 1'024}, dtype)});
      sums.Output({sums.Op("sum", {product}, {{"axes", Shape{i % 4 == 0 ? 1 : 0}}})});
    }
    Add("many inputs", inputs.Output({inputs.Op("add_n", addends)}), huge);
    Add("many sums", sums, huge);
  }
  Request sparse;
  const Name indices = sparse.Declared({1'000, 1}, kI64);
  const Name table = sparse.Declared({50, 8}, kI64);
  const Name rows = sparse.Op("gather_nd", {table, indices});
  const Name added = sparse.Op("scatter_nd_add", {table, indices, rows});
  Add("sparse", sparse.Output({sparse.Op("matmul", {added, table}, {{"transpose_a", true}})}),
      huge);
  ExpectAllCompileCleanly();
}

TEST_F(Nvrtc, MovesSixteenBytesAtOnce) {
  const auto wide = [](const std::string& access) {
    return testing::ContainsRegex(access + "\\.global\\.(v4\\.[bfu]32|v2\\.[bfu]64)");
  };
  for (DType dtype : {kI8, kBF16, kF32, kF64}) {
    SCOPED_TRACE(DTypeName(dtype));
    EXPECT_THAT(PtxOf(DeclaredOp("add", {{512, 512}, {512}}, {}, dtype)),
                testing::AllOf(wide("ld"), wide("st")));
  }
  EXPECT_THAT(PtxOf(DeclaredSum({512, 512}, {1, 512}, kBF16)), wide("ld"));
  EXPECT_THAT(PtxOf(DeclaredSum({512, 512}, {512, 1})),
              testing::AllOf(wide("ld"), HasSubstr("shfl.sync"), HasSubstr("add.rn.f64")));
}

TEST_F(Nvrtc, KeepsAProductAndASumApart) {
  Request r = DeclaredOp("mul", {{99}, {99}});
  r.Output({r.Op("add", {"n0", "i0"})});
  EXPECT_THAT(PtxOf(r), testing::AllOf(HasSubstr("mul.rn.f32"), Not(HasSubstr("fma."))));
}

TEST_F(Nvrtc, AMapHasSixtyFourBytesInFlightForEachThread) {
  const std::string ptx = PtxOf(DeclaredOp("neg", {{1 << 20}}));
  const auto count = [](const std::string& text, const char* instruction) {
    return std::vector<std::string>(absl::StrSplit(text, instruction)).size() - 1;
  };
  EXPECT_EQ(count(ptx, "ld.global.v4"), 4);
  // The loads for a pack that is not aligned come in the text where they come in time.
  EXPECT_EQ(count(ptx.substr(0, ptx.find("st.global")), "ld.global."), 1 + 16)
      << "the fault record and 16 elements";
}

TEST_F(Nvrtc, FindsAMaximumWithoutFloat64) {
  for (DType dtype : {kF32, kBF16}) {
    EXPECT_THAT(PtxOf(DeclaredOp("max", {{4096, 512}}, {{"axes", Shape{1}}}, dtype)),
                testing::AllOf(HasSubstr("shfl.sync"), Not(HasSubstr(".f64"))));
  }
}

TEST_F(Nvrtc, GivesPtxForACardThatItDoesNotKnow) {
  const std::string source = LaunchesOf(DeclaredOp("neg", {{9}})).at(0).source;
  EXPECT_THAT(OrThrow(cuda::CompileSource(source, 990)).cubin, HasSubstr(".entry fanfold_kernel"));
}

// 200 values that are all live cannot stay in the 32 registers that these bounds leave.
TEST_F(Nvrtc, CountsASpillBesideAHelperThatHasNone) {
  const std::string source = R"(
    extern "C" __global__ void __launch_bounds__(1024, 2) fanfold_kernel(volatile double* x) {
      double live[200];
      _Pragma("unroll") for (int i = 0; i < 200; ++i) live[i] = x[i];
      x[0] = pow(x[1], x[2]);
      _Pragma("unroll") for (int i = 0; i < 200; ++i) x[i] = live[i];
    })";
  // The second time, NVRTC's own cache would have it.
  for (int time = 0; time < 2; ++time) {
    const std::string log = OrThrow(cuda::CompileSource(source, 90)).log;
    EXPECT_THAT(log, HasSubstr(" 0 bytes spill stores"));
    EXPECT_GT(cuda::SpilledBytes(log), 1000);
  }
}

TEST_F(Nvrtc, ReportsTheCompilersLog) {
  EXPECT_THAT(cuda::CompileSource("no_such_type x;", 90).status().ToString(),
              HasSubstr("no_such_type"));
}

}  // namespace
}  // namespace fanfold::kernels::test
