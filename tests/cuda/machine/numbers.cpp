// The machine's 16-bit floats and tensor cores, after the PTX manual.

#include <bit>
#include <cmath>
#include <utility>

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

// With .NaN, either operand that is a NaN gives the canonical one. And +0.0 is above -0.0.
float max(float a, float b) {
  if (std::isnan(a) || std::isnan(b)) return std::bit_cast<float>(0x7fffffff);
  return a > b || (a == b && std::signbit(b)) ? a : b;
}

float min(float a, float b) { return std::isnan(a) || std::isnan(b) ? max(a, b) : -max(-a, -b); }

// The manual allows an error of one unit, so this gives the farther neighbour of the true value.
float reciprocal(float x) {
  const float nearest = 1 / x;
  const double exact = 1.0 / x;
  return nearest == exact ? nearest
                          : std::nextafter(nearest, exact > nearest ? INFINITY : -INFINITY);
}

// Threads 8 i to 8 i + 7 give the rows of matrix i. A row of 16 bytes goes to a group of four
// consecutive threads, and thread 0 gets its start. With .trans, a column does.
void load_matrices(Thread* warp) {
  for (int matrix = 0; matrix < 4; ++matrix) {
    const auto at = [&](int row, int column) -> unsigned {
      if (warp->transposed) std::swap(row, column);
      return static_cast<const unsigned short*>(warp[8 * matrix + row].row)[column];
    };
    for (int lane = 0; lane < kWarp; ++lane)
      warp[lane].matrices[matrix] = at(lane / 4, lane % 4 * 2) | at(lane / 4, lane % 4 * 2 + 1)
                                                                     << 16;
  }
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
