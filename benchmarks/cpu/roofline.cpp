// The machine's limits, in the vector type of the kernels. roofline.py compiles and calls it.
#include "dot.h"

using namespace octavo;

// Reads `streams` parts of the memory side by side, since a core may get more from several.
extern "C" int read_memory(const char* memory, size_t bytes, int streams, int ahead) {
  const size_t part = bytes / streams / 4096 * 4096;
  Ints sum = {};
  for (size_t at = 0; at < part; at += 64)
    for (int stream = 0; stream < streams; ++stream) {
      const char* const line = memory + stream * part + at;
      if (ahead) __builtin_prefetch(line + ahead);
      for (size_t byte = 0; byte < 64; byte += sizeof(Ints)) sum |= load<Ints>(line + byte);
    }
  return any(sum != 0);
}

// Gives the number of multiply-adds. Their operands stay in the registers and L1.
template <class Lanes>
double multiply(const uint32_t* operands, int turns, float* sink) {
  using Vector = typename Lanes::Vector;
  Sums<Lanes, kRows> sums;
  for (int turn = 0; turn < turns; ++turn) {
    asm volatile("" : "+r"(operands));
    sums.add(operands, 1, load<Vector>(operands), load<Vector>(operands + kLanes));
  }
  Floats total = {};
  OCTAVO_UNROLL
  for (int i = 0; i < 2 * kRows; ++i) total += sums.total(i / 2, i % 2);
  *sink = sum_lanes(total);
  return 2. * kRows * kLanes * Lanes::kPerLane * turns;
}

extern "C" double multiply_int16(const uint32_t* operands, int turns, float* sink) {
  return multiply<PairLanes>(operands, turns, sink);
}

extern "C" double multiply_float32(const uint32_t* operands, int turns, float* sink) {
  return multiply<FloatLanes>(operands, turns, sink);
}
