/* Lets CUDA C++ compile for this processor. The stand-in driver runs a block's threads as coroutines. */
#include <math.h>
#include <stdint.h>
#include <string.h>

extern "C" {
struct Index { unsigned x; };
extern Index threadIdx, blockIdx;
void __syncthreads(void);
uint64_t exchange_with_lane(uint64_t value, int distance);
}

#define __global__
#define __shared__ static
#define __launch_bounds__(...)
#define alignas(bytes)
#define uint unsigned
#define uchar uint8_t
#define ushort uint16_t
#define half _Float16
#define __syncwarp __syncthreads
#define CUDART_INF_F INFINITY
#define CUDART_NAN_F NAN

template <class T> T __shfl_xor_sync(unsigned, T value, int distance) {
  uint64_t bits = 0;
  memcpy(&bits, &value, sizeof value);
  bits = exchange_with_lane(bits, distance);
  memcpy(&value, &bits, sizeof value);
  return value;
}
template <class T> T min(T a, T b) { return b < a || a != a ? b : a; }
template <class T> T max(T a, T b) { return b > a || a != a ? b : a; }

/* The driver calls launch_NAME, which unpacks as many arguments as the kernel takes. */
template <class... A, class... Done> void unpack(void (*kernel)(A...), const int64_t *arguments, Done... done) {
  if constexpr (sizeof...(A) == sizeof...(Done)) kernel(done...);
  else unpack(kernel, arguments + 1, done..., *arguments);
}
template <class... A> constexpr int arity(void (*)(A...)) { return sizeof...(A); }
#define EXPORT(name)                                                               \
  extern "C" int launch_##name(const int64_t *arguments) {                         \
    if (arguments) unpack(name, arguments);                                        \
    return arity(name);                                                            \
  }
