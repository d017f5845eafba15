// Makes the CPU device interpret its chains.

#ifndef FANFOLD_TESTS_KERNELS_SUPPORT_EXECUTABLE_MEMORY_H_
#define FANFOLD_TESTS_KERNELS_SUPPORT_EXECUTABLE_MEMORY_H_

#include <linux/filter.h>
#include <linux/seccomp.h>
#include <sys/mman.h>
#include <sys/prctl.h>
#include <sys/syscall.h>

#include <cstddef>
#include <iterator>
#include <stdexcept>

namespace fanfold::kernels::test {

// What a service manager's MemoryDenyWriteExecute does. It binds the calling thread, for good.
inline void ForbidExecutableMemory() {
  sock_filter filter[] = {BPF_STMT(BPF_LD | BPF_W | BPF_ABS, offsetof(seccomp_data, nr)),
                          BPF_JUMP(BPF_JMP | BPF_JEQ | BPF_K, SYS_mprotect, 0, 3),
                          BPF_STMT(BPF_LD | BPF_W | BPF_ABS, offsetof(seccomp_data, args[2])),
                          BPF_JUMP(BPF_JMP | BPF_JSET | BPF_K, PROT_EXEC, 0, 1),
                          BPF_STMT(BPF_RET | BPF_K, SECCOMP_RET_ERRNO | EPERM),
                          BPF_STMT(BPF_RET | BPF_K, SECCOMP_RET_ALLOW)};
  const sock_fprog program = {std::size(filter), filter};
  if (prctl(PR_SET_NO_NEW_PRIVS, 1, 0, 0, 0) != 0 ||
      prctl(PR_SET_SECCOMP, SECCOMP_MODE_FILTER, &program) != 0) {
    throw std::runtime_error("this kernel has no seccomp filters");
  }
}

}  // namespace fanfold::kernels::test

#endif  // FANFOLD_TESTS_KERNELS_SUPPORT_EXECUTABLE_MEMORY_H_
