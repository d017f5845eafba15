fanfold_library(fanfold_core
  SOURCES core/buffer_pool.cc core/invocation.cc core/node_status.cc core/numbers.cc
          core/shape.cc common/compile_meter.cc common/fault.cc common/heap_bytes.cc
          common/prune_outputs.cc
  PUBLIC fanfold_base absl::inlined_vector absl::synchronization)

fanfold_library(fanfold_ops
  SOURCES ops/attributes.cc ops/constant_fold.cc ops/graph.cc ops/op.cc ops/op_call.cc ops/trace.cc
          ops/sparse_sums.cc ops/value.cc ops/table/binary_ops.cc ops/table/layout_ops.cc
          ops/table/mask_ops.cc ops/table/random_ops.cc ops/table/reduction_ops.cc
          ops/table/row_ops.cc ops/table/shape_ops.cc ops/table/sparse_ops.cc
          ops/table/training_ops.cc ops/table/unary_ops.cc ops/table/update_ops.cc
  PUBLIC fanfold_core absl::flat_hash_map absl::hash)

fanfold_library(fanfold_compiler
  SOURCES compiler/compile.cc compiler/explain.cc compiler/expression.cc compiler/fusion.cc
          compiler/gradient.cc compiler/memory.cc compiler/plan_cache.cc compiler/plan_key.cc
          compiler/merge.cc compiler/storage.cc compiler/structure.cc compiler/update_order.cc
  PUBLIC fanfold_ops)

# These use vectors of at most 256 bits, so a machine with AVX-512 runs their AVX2 build.
set(narrow_simd_sources cpu/matmul/gemv.cc cpu/simd/moves.cc)
set(simd_sources ${narrow_simd_sources}
  cpu/chain/interpreter.cc cpu/matmul/gemm.cc cpu/simd/functions.cc cpu/simd/reductions.cc
  cpu/simd/steps.cc)
fanfold_library(fanfold_cpu
  SOURCES cpu/cpu_device.cc cpu/scan_phases.cc cpu/sparse_phases.cc
          cpu/chain/chain_writer.cc cpu/chain/x86/assembler.cc cpu/matmul/matmul_phases.cc
          cpu/parallel/executor.cc cpu/parallel/phase.cc
          cpu/simd/tile_layout.cc
          cpu/tiling/box_runner.cc cpu/tiling/fused_phases.cc cpu/tiling/grid.cc cpu/tiling/lower.cc
          cpu/tiling/prefetch_plan.cc cpu/tiling/rewrite.cc cpu/tiling/row_stages.cc
          cpu/tiling/tile_program.cc cpu/tiling/wrap_repeats.cc
          ${simd_sources}
  PUBLIC fanfold_core
  PRIVATE hwy::hwy TBB::tbb)
# The sanitizer presets read this list, to compile these sources with fewer checks.
list(TRANSFORM simd_sources PREPEND ${CMAKE_CURRENT_SOURCE_DIR}/ OUTPUT_VARIABLE simd_paths)
set_property(TARGET fanfold_cpu PROPERTY FANFOLD_SIMD_SOURCES ${simd_paths})
set_source_files_properties(cpu/chain/x86/assembler.cc PROPERTIES SKIP_UNITY_BUILD_INCLUSION ON)
# The instruction sets to build are listed, and not those to leave out, since Highway adds more.
set(narrow_targets "HWY_AVX2|HWY_SSE4|HWY_NEON|HWY_SCALAR")
# Without SIMD, the loops are scalar. Highway 1.2's emulated vectors give 0 for a division by 0.
target_compile_definitions(fanfold_cpu PRIVATE HWY_BROKEN_EMU128=1)
# The two -fno flags let selects and sqrt vectorize; unlike fast-math they change no value.
set_source_files_properties(${simd_sources} PROPERTIES
  SKIP_UNITY_BUILD_INCLUSION ON
  COMPILE_OPTIONS "-O3;-fno-math-errno;-fno-trapping-math;-Wno-unknown-pragmas"
  COMPILE_DEFINITIONS "HWY_DISABLED_TARGETS=(~(${narrow_targets}|HWY_AVX3))")
set_source_files_properties(${narrow_simd_sources} PROPERTIES
  COMPILE_DEFINITIONS "HWY_DISABLED_TARGETS=(~(${narrow_targets}))")

if(TARGET xbyak::xbyak)
  target_link_libraries(fanfold_cpu PRIVATE xbyak::xbyak)
endif()

add_subdirectory(cuda)
