#pragma once

#include "narrow_float.h"

using __nv_bfloat16 = tensorir_emulator::NarrowFloat<tensorir_emulator::Type::bf16>;
using nv_bfloat16 = __nv_bfloat16;

TENSORIR_INLINE float __bfloat162float(const nv_bfloat16& x) { return x; }
TENSORIR_INLINE nv_bfloat16 __float2bfloat16(float x) { return x; }
TENSORIR_INLINE nv_bfloat16 __float2bfloat16_rn(float x) { return x; }
TENSORIR_INLINE nv_bfloat16 __double2bfloat16(double x) { return x; }
TENSORIR_INLINE unsigned short __bfloat16_as_ushort(const nv_bfloat16& x) { return x.bits; }
TENSORIR_INLINE nv_bfloat16 __ushort_as_bfloat16(unsigned short x) {
  return nv_bfloat16::from_bits(x);
}
