#pragma once

#include "narrow_float.h"

using __half = tensorir_emulator::NarrowFloat<tensorir_emulator::Type::f16>;
using half = __half;

TENSORIR_INLINE float __half2float(const half& x) { return x; }
TENSORIR_INLINE half __float2half(float x) { return x; }
TENSORIR_INLINE half __float2half_rn(float x) { return x; }
TENSORIR_INLINE half __double2half(double x) { return x; }
TENSORIR_INLINE unsigned short __half_as_ushort(const half& x) { return x.bits; }
TENSORIR_INLINE half __ushort_as_half(unsigned short x) { return half::from_bits(x); }
