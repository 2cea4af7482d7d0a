// The number formats that the host does not have, and conversions as a GPU rounds them.

#include <algorithm>
#include <cmath>

#include "machine.h"

namespace tensorir_emulator {
namespace {

constexpr unsigned short kNarrowNan = 0x7FFF;

template <class T>
T read_as(const void* address) {
  T value;
  memcpy(&value, address, sizeof value);
  return value;
}

template <class T>
void write_as(void* address, T value) {
  memcpy(address, &value, sizeof value);
}

}  // namespace

float widen(Type type, unsigned short bits) {
  uint32_t wide = uint32_t(bits) << 16;
  if (type == Type::bf16) return read_as<float>(&wide);
  uint32_t magnitude = bits & 0x7FFF;
  if (magnitude < 0x400) return (bits >> 15 ? -0x1p-24f : 0x1p-24f) * magnitude;
  uint32_t rebias = magnitude >= 0x7C00 ? 255 - 31 : 127 - 15;
  wide = (wide & 0x80000000) | ((magnitude << 13) + (rebias << 23));
  return read_as<float>(&wide);
}

// To the nearest, and ties to even.
unsigned short narrow(Type type, double value) {
  if (std::isnan(value)) return kNarrowNan;
  int fraction_bits = type == Type::f16 ? 10 : 7, bias = type == Type::f16 ? 15 : 127;
  uint64_t wide = read_as<uint64_t>(&value), one = uint64_t(1) << 52;
  unsigned sign = wide >> 63 << 15, infinity = (2 * bias + 1) << fraction_bits;
  int exponent = int(wide >> 52 & 0x7FF) - 1023 + bias;
  int dropped = 52 - fraction_bits + std::max(1 - exponent, 0);
  if (dropped > 53) return sign;
  uint64_t digits = (wide & (one - 1)) | one;
  digits = (digits + (uint64_t(1) << (dropped - 1)) - 1 + (digits >> dropped & 1)) >> dropped;
  // The leading digit adds one to the exponent, and so does a carry out of the fraction.
  uint64_t magnitude = (uint64_t(std::max(exponent - 1, 0)) << fraction_bits) + digits;
  return sign | std::min<uint64_t>(magnitude, infinity);
}

double extremum(double a, double b, bool is_maximum, bool keeps_nan) {
  if (std::isnan(a)) return keeps_nan ? a : b;
  if (std::isnan(b)) return keeps_nan ? b : a;
  bool is_less = a == b ? std::signbit(a) : a < b;
  return is_less == is_maximum ? b : a;
}

int size_of(Type type) {
  if (type == Type::s8 || type == Type::u8) return 1;
  return type == Type::f16 || type == Type::bf16 ? 2 : 4;
}

double read_number(Type type, const void* address) {
  switch (type) {
    case Type::s8: return read_as<int8_t>(address);
    case Type::u8: return read_as<uint8_t>(address);
    case Type::s32: return read_as<int32_t>(address);
    case Type::f32: return read_as<float>(address);
    default: return widen(type, read_as<uint16_t>(address));
  }
}

void write_number(Type type, void* address, double value, bool saturates) {
  if (saturates) {
    double high = type == Type::s32 ? INT32_MAX : type == Type::f16 ? 65504 : 0x1.FFFFFEp127;
    value = std::isnan(value) ? 0 : std::clamp(value, type == Type::s32 ? INT32_MIN : -high, high);
  }
  switch (type) {
    case Type::s32: return write_as(address, uint32_t(int64_t(value)));
    case Type::f32: return write_as(address, float(value));
    default: return write_as(address, narrow(type, value));
  }
}

}  // namespace tensorir_emulator
