// The 16-bit floats. An operation is done in float, which is wide enough to round it correctly.
#pragma once

#include "rewriting.h"

namespace tensorir_emulator {

template <Type type>
struct NarrowFloat {
  unsigned short bits;

  NarrowFloat() = default;
  TENSORIR_INLINE NarrowFloat(double value) : bits(narrow(type, value)) {}
  TENSORIR_INLINE operator float() const { return widen(type, bits); }

  // GCC calls no hook for a trivial struct that goes straight into a call, or comes out of one.
  TENSORIR_INLINE NarrowFloat(const NarrowFloat& other) : bits(other.bits) {}
  TENSORIR_INLINE NarrowFloat& operator=(const NarrowFloat& other) {
    bits = other.bits;
    return *this;
  }

#define TENSORIR_OPERATOR(op)                                                                 \
  friend TENSORIR_INLINE NarrowFloat operator op(const NarrowFloat& x, const NarrowFloat& y) { \
    return float(x) op float(y);                                                              \
  }                                                                                           \
  TENSORIR_INLINE NarrowFloat& operator op##=(const NarrowFloat& y) { return *this = *this op y; }

  TENSORIR_OPERATOR(+) TENSORIR_OPERATOR(-) TENSORIR_OPERATOR(*) TENSORIR_OPERATOR(/)
  TENSORIR_INLINE NarrowFloat operator-() const { return from_bits(bits ^ 0x8000); }

  static TENSORIR_INLINE NarrowFloat from_bits(unsigned short bits) {
    NarrowFloat result;
    result.bits = bits;
    return result;
  }
};

}  // namespace tensorir_emulator
