/* Preloaded, this hides every vector extension past AVX2 from the libraries that ask the processor. */
#define _GNU_SOURCE
#include <cpuid.h>
#include <signal.h>
#include <stdio.h>
#include <stdlib.h>
#include <sys/syscall.h>
#include <ucontext.h>
#include <unistd.h>

enum { ARCH_SET_CPUID = 0x1012, STRUCTURED_FEATURES = 7 };

static long allow_cpuid(int is_allowed) { return syscall(SYS_arch_prctl, ARCH_SET_CPUID, is_allowed); }

static void answer(int number, siginfo_t *info, void *context) {
  greg_t *registers = ((ucontext_t *)context)->uc_mcontext.gregs;
  const unsigned char *instruction = (const unsigned char *)registers[REG_RIP];
  if (instruction[0] != 0x0f || instruction[1] != 0xa2) {
    signal(number, SIG_DFL); /* a real fault, which now happens again */
    return;
  }
  unsigned a, b, c, d, leaf = registers[REG_RAX], part = registers[REG_RCX];
  allow_cpuid(1);
  __cpuid_count(leaf, part, a, b, c, d);
  allow_cpuid(0);
  if (leaf == STRUCTURED_FEATURES) {
    b = part ? 0 : b & (bit_AVX2 | bit_BMI | bit_BMI2 | bit_FSGSBASE);
    a = c = d = 0;
  }
  registers[REG_RAX] = a, registers[REG_RBX] = b, registers[REG_RCX] = c, registers[REG_RDX] = d;
  registers[REG_RIP] += 2;
}

/* TVM sets a handler of its own on import, to which every later CPUID would look like a crash. */
sighandler_t signal(int number, sighandler_t handler) {
  struct sigaction before;
  if (number == SIGSEGV && handler != SIG_DFL) return SIG_DFL;
  if (sigaction(number, &(struct sigaction){.sa_handler = handler, .sa_flags = SA_RESTART}, &before)) return SIG_ERR;
  return before.sa_handler;
}

__attribute__((constructor)) static void hide(void) {
  unsetenv("LD_PRELOAD");
  sigaction(SIGSEGV, &(struct sigaction){.sa_sigaction = answer, .sa_flags = SA_SIGINFO}, NULL);
  if (allow_cpuid(0)) {
    fputs("This processor cannot trap CPUID, so its newer extensions cannot be hidden.\n", stderr);
    exit(1);
  }
}
