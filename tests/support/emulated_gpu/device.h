/* Lets CUDA C++ compile for this processor, once translation.py has replaced its inline PTX. */
#include <math.h>
#include <stdint.h>
#include <string.h>

namespace emulator {
extern "C" {
#include "threads.h"
/* The linker marks the ends of the section that holds every static __shared__ array. */
__attribute__((weak, visibility("hidden"))) extern unsigned char __start_static_shared[], __stop_static_shared[];

/* -fsanitize=alignment calls this. */
struct SourceLocation { const char *file; unsigned line, column; };
void __ubsan_handle_type_mismatch_v1(const SourceLocation *at, void *) {
  kernel_fault(MISALIGNED_ADDRESS, at->line, "misaligned access");
}
}

__attribute__((error("this architecture lacks the instruction"))) void missing_instruction();

template <class To, class From> To reinterpret(From from) {
  To to{};
  memcpy(&to, &from, sizeof to < sizeof from ? sizeof to : sizeof from);
  return to;
}

template <char constraint, class T> constexpr bool fits =
    sizeof(T) == (constraint == 'h' ? 2 : constraint == 'l' ? 8 : 4) && __is_scalar(T) &&
    __is_floating_point(T) == (constraint == 'f');
template <char constraint, class T> uint64_t read_register(T value) {
  static_assert(fits<constraint, T>, "the operand's type does not match its constraint");
  return reinterpret<uint64_t>(value);
}
template <char constraint, class T> void write_register(T &to, uint64_t bits) {
  static_assert(fits<constraint, T>, "the operand's type does not match its constraint");
  to = reinterpret<T>(bits);
}
template <char constraint, class T> void *accumulator(T &sum) {
  static_assert(fits<constraint, T>, "the operand's type does not match its constraint");
  return &sum;
}
template <int64_t value> constexpr uint64_t immediate = value;

inline void meet_lanes(unsigned mask, WarpInstruction *instruction, Operands *operands, int line) {
  if (~mask) kernel_fault(LAUNCH_FAILED, line, "the emulator runs only masks of whole warps");
  meet_warp(instruction, operands, 0, line);
}
template <class T> T read_lane(unsigned mask, T value, unsigned lane, int line) {
  Operands operands;
  operands.in[0] = reinterpret<uint64_t>(value), operands.in[1] = lane % LANES;
  meet_lanes(mask, shuffle, &operands, line);
  return reinterpret<T>(operands.out[0]);
}

struct Argument {
  int64_t bits;
  template <class T> operator T() const { return reinterpret<T>(bits); }
};
template <class... A, class... Done> void call(void (*kernel)(A...), const int64_t *arguments, Done... done) {
  if constexpr (sizeof...(A) == sizeof...(Done)) kernel(done...);
  else call(kernel, arguments + 1, done..., Argument{*arguments});
}
template <class... A> constexpr int arity(void (*)(A...)) { return sizeof...(A); }
}  // namespace emulator

/* Defines the Launcher of grid.h. */
#define EXPORT(name, most_threads)                                                                 \
  extern "C" int launch_##name(const int64_t *arguments) {                                         \
    using namespace emulator;                                                                      \
    if (arguments) call(::name, arguments);                                                        \
    else declare_kernel(most_threads, __start_static_shared, __stop_static_shared);                \
    return arity(::name);                                                                          \
  }

using emulator::blockDim, emulator::blockIdx, emulator::gridDim, emulator::threadIdx;

#define __global__
#define __device__
#define __host__
#define __forceinline__ inline
#define __shared__ __attribute__((section("static_shared"))) static
#define __launch_bounds__(...)
#define __align__(bytes) __attribute__((aligned(bytes)))
#define alignas(bytes) __align__(bytes)
#define CUDART_INF_F INFINITY
#define CUDART_INF double(INFINITY)
#define CUDART_NAN double(NAN)
#define CUDART_NAN_F NAN

using uint = unsigned;
using uchar = uint8_t;
using ushort = uint16_t;
using half = _Float16;

namespace emulator {
/* Copies go member by member, because the sanitizer does not check the source of a trivial copy. */
template <class T> struct __align__(2 * sizeof(T)) Pair {
  T x, y;
  Pair() = default;
  constexpr Pair(T x, T y) : x(x), y(y) {}
  constexpr Pair(const Pair &other) : Pair(other.x, other.y) {}
  Pair &operator=(const Pair &other) { return x = other.x, y = other.y, *this; }
};
template <class T> struct __align__(4 * sizeof(T)) Quad {
  T x, y, z, w;
  Quad() = default;
  constexpr Quad(T x, T y, T z, T w) : x(x), y(y), z(z), w(w) {}
  constexpr Quad(const Quad &other) : Quad(other.x, other.y, other.z, other.w) {}
  Quad &operator=(const Quad &other) { return x = other.x, y = other.y, z = other.z, w = other.w, *this; }
};
}  // namespace emulator

#define VECTORS(T)                                      \
  using T##2 = emulator::Pair<T>;                       \
  using T##4 = emulator::Quad<T>;                       \
  inline T##2 make_##T##2(T x, T y) { return {x, y}; }  \
  inline T##4 make_##T##4(T x, T y, T z, T w) { return {x, y, z, w}; }
VECTORS(int) VECTORS(uint) VECTORS(float) VECTORS(ushort) VECTORS(uchar)
#undef VECTORS

inline uint __float_as_uint(float value) { return emulator::reinterpret<uint>(value); }
inline int __float_as_int(float value) { return emulator::reinterpret<int>(value); }
inline float __uint_as_float(uint bits) { return emulator::reinterpret<float>(bits); }
inline float __int_as_float(int bits) { return emulator::reinterpret<float>(bits); }
inline half __float2half_rn(float value) { return half(value); }
inline ushort __half_as_ushort(half value) { return emulator::reinterpret<ushort>(value); }
inline half __ushort_as_half(ushort bits) { return emulator::reinterpret<half>(bits); }
inline uint __umulhi(uint a, uint b) { return (uint64_t)a * b >> 32; }

/* As fminf and fmaxf do, these prefer a number to a NaN. */
template <class T> T min(T a, T b) { return b < a || a != a ? b : a; }
template <class T> T max(T a, T b) { return b > a || a != a ? b : a; }

/* One thread runs at a time, so plain accesses are atomic and ordered. */
inline void __threadfence() {}
template <class T> T __ldg(const T *from) { return *from; }
template <class T> T __ldcg(const T *from) { return *from; }
template <class T, class U> T atomicAdd(T *to, U value) {
  T old = *to;
  return *to += value, old;
}

#define CALLERS_LINE int line = __builtin_LINE()
inline size_t __cvta_generic_to_shared(const void *pointer, CALLERS_LINE) { return emulator::shared_address(pointer, line); }
inline void __syncthreads(CALLERS_LINE) { emulator::meet_block(line); }
inline void __syncwarp(unsigned mask = ~0u, CALLERS_LINE) { emulator::meet_lanes(mask, nullptr, nullptr, line); }
template <class T> T __shfl_sync(unsigned mask, T value, int lane, int width = 32, CALLERS_LINE) {
  return emulator::read_lane(mask, value, (threadIdx.x & -width) | (lane & (width - 1)), line);
}
template <class T> T __shfl_xor_sync(unsigned mask, T value, int distance, int width = 32, CALLERS_LINE) {
  unsigned own = threadIdx.x % 32, other = own ^ distance;
  return emulator::read_lane(mask, value, other > (own | (width - 1)) ? own : other, line);
}
#undef CALLERS_LINE
