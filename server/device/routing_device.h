// The device of `--device auto` on a machine with a GPU.

#ifndef FANFOLD_SERVER_DEVICE_ROUTING_DEVICE_H_
#define FANFOLD_SERVER_DEVICE_ROUTING_DEVICE_H_

#include "kernels/core/device.h"

namespace fanfold::server {

// Runs a plan on the CPU if it needs nothing that is on the card, and one core would finish it
// sooner than its tensors could cross the bus. The plan alone decides, so a request's bits repeat.
std::unique_ptr<kernels::Device> MakeRoutingDevice(std::unique_ptr<kernels::Device> card,
                                                   std::unique_ptr<kernels::Device> cpu);

}  // namespace fanfold::server

#endif  // FANFOLD_SERVER_DEVICE_ROUTING_DEVICE_H_
