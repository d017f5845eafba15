#include "server/rounds/collectives/collective.h"

namespace fanfold::server {

const Collective* FindCollective(int kind_number) {
  for (const Collective* collective : {&AllReduce(), &Broadcast(), &AllGather(), &Barrier()}) {
    if (collective->kind().number == kind_number) return collective;
  }
  return nullptr;
}

}  // namespace fanfold::server
