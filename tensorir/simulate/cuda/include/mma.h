// The wmma interface. NVIDIA leaves open which lane holds which element; here the lanes hold equal
// stretches of the matrix, row after row.
#pragma once

#include "cuda_bf16.h"
#include "cuda_fp16.h"

namespace tensorir_emulator {

template <class T>
struct TypeOf;
template <Type type>
struct TypeOf<NarrowFloat<type>> { static constexpr Type value = type; };
template <>
struct TypeOf<float> { static constexpr Type value = Type::f32; };
template <>
struct TypeOf<signed char> { static constexpr Type value = Type::s8; };
template <>
struct TypeOf<unsigned char> { static constexpr Type value = Type::u8; };
template <>
struct TypeOf<int> { static constexpr Type value = Type::s32; };

constexpr bool accumulates_in(Type factor, Type sum) {
  if (factor == Type::s8 || factor == Type::u8) return sum == Type::s32;
  if (factor == Type::f16) return sum == Type::f16 || sum == Type::f32;
  return factor == Type::bf16 && sum == Type::f32;
}

template <class T, int rows, int columns>
struct FragmentOf {
  using element_type = T;
  static constexpr int num_elements = rows * columns / 32;
  T x[num_elements];

  FragmentOf() { poison(x, sizeof x); }
  TENSORIR_INLINE Fragment described() const { return {(void*)x, TypeOf<T>::value, rows, columns}; }
};

}  // namespace tensorir_emulator

namespace nvcuda::wmma {

struct matrix_a;
struct matrix_b;
struct accumulator;
struct row_major { static constexpr bool by_rows = true; };
struct col_major { static constexpr bool by_rows = false; };
enum layout_t { mem_row_major, mem_col_major };

template <class Use, int m, int n, int k, class T, class Layout = void>
struct fragment;
template <int m, int n, int k, class T, class Layout>
struct fragment<matrix_a, m, n, k, T, Layout> : tensorir_emulator::FragmentOf<T, m, k> {};
template <int m, int n, int k, class T, class Layout>
struct fragment<matrix_b, m, n, k, T, Layout> : tensorir_emulator::FragmentOf<T, k, n> {};
template <int m, int n, int k, class T>
struct fragment<accumulator, m, n, k, T> : tensorir_emulator::FragmentOf<T, m, n> {
  static_assert(k == 16 && m * n == 256 && m >= 8 && n >= 8,
                "a wmma shape is 16x16x16, 32x8x16 or 8x32x16");
};

template <class Fragment>
void fill_fragment(Fragment& matrix, const typename Fragment::element_type& value) {
  for (auto& element : matrix.x) element = value;
}

template <class Use, int m, int n, int k, class T, class Layout>
void load_matrix_sync(fragment<Use, m, n, k, T, Layout>& matrix, const T* from, unsigned stride) {
  tensorir_emulator::load_fragment(matrix.described(), from, stride, Layout::by_rows);
}

template <int m, int n, int k, class T>
void load_matrix_sync(fragment<accumulator, m, n, k, T>& matrix, const T* from, unsigned stride,
                      layout_t layout) {
  tensorir_emulator::load_fragment(matrix.described(), from, stride, layout == mem_row_major);
}

template <int m, int n, int k, class T>
void store_matrix_sync(T* to, const fragment<accumulator, m, n, k, T>& matrix, unsigned stride,
                       layout_t layout) {
  tensorir_emulator::store_fragment(matrix.described(), to, stride, layout == mem_row_major);
}

template <int m, int n, int k, class D, class T, class LayoutA, class LayoutB, class C>
void mma_sync(fragment<accumulator, m, n, k, D>& d,
              const fragment<matrix_a, m, n, k, T, LayoutA>& a,
              const fragment<matrix_b, m, n, k, T, LayoutB>& b,
              const fragment<accumulator, m, n, k, C>& c, bool saturates = false) {
  using namespace tensorir_emulator;
  static_assert(accumulates_in(TypeOf<T>::value, TypeOf<C>::value) &&
                    accumulates_in(TypeOf<T>::value, TypeOf<D>::value),
                "wmma cannot accumulate products of this type in that one");
  multiply_fragments(d.described(), a.described(), b.described(), c.described(), saturates);
}

}  // namespace nvcuda::wmma
