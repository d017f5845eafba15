// What the machine, or the container, lets this process use.

#ifndef FANFOLD_SERVER_MACHINE_H_
#define FANFOLD_SERVER_MACHINE_H_

#include <cstdint>

namespace fanfold::server {

int AllowedCpus();
int64_t AllowedMemoryBytes();

}  // namespace fanfold::server

#endif  // FANFOLD_SERVER_MACHINE_H_
