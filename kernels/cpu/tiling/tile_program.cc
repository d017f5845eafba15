#include "kernels/cpu/tiling/tile_program.h"

#include "kernels/common/heap_bytes.h"

namespace fanfold::kernels::cpu {
namespace {

template <typename... Containers>
int64_t BlocksOf(const Containers&... containers) {
  return (HeapBytes(containers) + ...);
}

}  // namespace

void ShrinkToFit(TileProgram& p) {
  const auto shrink = [](auto&... lists) { (lists.shrink_to_fit(), ...); };
  shrink(p.accesses, p.register_offsets, p.constants, p.scalars, p.loads, p.invariants, p.uniforms,
         p.computes, p.output_pointers, p.stores, p.reductions);
  for (TileProgram::Compute& compute : p.computes) shrink(compute.chain.instructions);
}

int64_t OwnedBytes(const TileProgram& p) {
  int64_t bytes =
      BlocksOf(p.extents, p.grid.box, p.grid.counts, p.grid.slice, p.accesses, p.register_offsets,
               p.constants, p.scalars, p.loads, p.invariants, p.uniforms, p.computes,
               p.output_pointers, p.stores, p.reductions, p.stored);
  for (const Access& access : p.accesses) bytes += HeapBytes(access);
  for (const auto* loads : {&p.scalars, &p.loads}) {
    for (const TileProgram::Load& load : *loads)
      bytes += BlocksOf(load.layout.starts, load.layout.shuffles);
  }
  for (const TileProgram::Compute& compute : p.computes) {
    const Chain& chain = compute.chain;
    bytes += BlocksOf(chain.instructions, chain.row_sums, chain.prefetched) + chain.code_bytes +
             (chain.code ? BlockBytes(32) : 0);
  }
  for (const TileProgram::Store& store : p.stores)
    bytes += BlocksOf(store.layout.starts, store.layout.shuffles);
  for (const TileProgram::Reduction& reduction : p.reductions)
    bytes += BlocksOf(reduction.layout.kept, reduction.layout.reduced);
  return bytes;
}

}  // namespace fanfold::kernels::cpu
