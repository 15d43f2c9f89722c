// The machine's 16-bit floats and tensor cores, after the PTX manual.

#include <bit>
#include <cmath>

#include "machine.h"

namespace emulation {
namespace {

constexpr unsigned short kNaN = 0x7fff;

float element(unsigned pair, int which, bool bfloat) {
  const unsigned bits = pair >> (16 * which) & 0xffff;
  return bfloat ? std::bit_cast<float>(bits << 16) : half_to_float(bits);
}

}  // namespace

float half_to_float(unsigned short bits) {
  const int exponent = bits >> 10 & 31;
  const int fraction = bits & 1023;
  const float size = exponent == 31  ? (fraction ? NAN : INFINITY)
                     : exponent == 0 ? std::ldexp(float(fraction), -24)
                                     : std::ldexp(float(1024 + fraction), exponent - 25);
  return bits >> 15 ? -size : size;
}

unsigned short float_to_half(float x) {
  if (std::isnan(x)) return kNaN;
  const int sign = std::signbit(x) << 15;
  if (std::abs(x) >= 65520) return sign | 31 << 10;
  const int exponent = std::abs(x) < 0x1p-14F ? -14 : std::ilogb(x);
  // Rounding up to the next power of two carries into the exponent.
  const int units = int(std::nearbyint(std::ldexp(std::abs(x), 10 - exponent)));
  return sign | (((exponent + 14) << 10) + units);
}

unsigned short float_to_bfloat(float x) {
  const auto bits = std::bit_cast<unsigned>(x);
  return std::isnan(x) ? kNaN : (bits + 0x7fff + (bits >> 16 & 1)) >> 16;
}

// Four neighbouring lanes hold a row of A and C, and a column of B, two elements to a register.
void multiply(Thread* warp) {
  float a[16][16];
  float b[16][8];
  for (int lane = 0; lane < kWarp; ++lane) {
    const Thread& thread = warp[lane];
    for (int i = 0; i < 8; ++i) {
      a[lane / 4 + i / 2 % 2 * 8][lane % 4 * 2 + i % 2 + i / 4 * 8] =
          element(thread.a[i / 2], i % 2, thread.bfloat);
    }
    for (int i = 0; i < 4; ++i)
      b[lane % 4 * 2 + i % 2 + i / 2 * 8][lane / 4] =
          element(thread.b[i / 2], i % 2, thread.bfloat);
  }
  for (int lane = 0; lane < kWarp; ++lane) {
    for (int i = 0; i < 4; ++i) {
      double sum = warp[lane].c[i];
      for (int k = 0; k < 16; ++k)
        sum += double{a[lane / 4 + i / 2 * 8][k]} * b[k][lane % 4 * 2 + i % 2];
      warp[lane].c[i] = static_cast<float>(sum);
    }
  }
}

}  // namespace emulation
