// A kernel's local arrays. Each declaration has a window of addresses, with a part for each thread,
// so an access is checked against its own array even through a cast or in another function.

#include <sys/mman.h>

#include <algorithm>

#include "machine.h"

namespace tensorir_emulator {
namespace {

constexpr Size kMaxLocalBytes = 512 << 10;

struct LocalArray {
  const char* name;
  char* first;  // thread 0's
  Size size, element_size, pitch;
  Size mapped_bytes;
};

LocalArray local_arrays[kLocalWindows];

[[noreturn]] __attribute__((noinline)) void fail_local(const LocalArray& array, const void* address,
                                                       int size, Kind kind, Site site) {
  char* own = array.first + running->id * array.pitch;
  Buffer buffer = {array.name, own, int64_t(array.size), int(array.element_size)};
  require_aligned(*running, site, buffer, address, size, kind);
  fail_bounds(*running, site, buffer, static_cast<const char*>(address) - own, size, kind);
}

}  // namespace

void* local_array(int declaration, const char* name, Size size, Size element, Size alignment) {
  LocalArray& array = local_arrays[declaration];
  char* start = middle(kBufferWindows + declaration);
  // An odd multiple of its alignment, so that an array is never more aligned than declared.
  Size pitch = (size / alignment / 2 + 1) * 2 * alignment;
  Size end = alignment + pitch * blockDim.x * blockDim.y * blockDim.z;
  bool fits = size <= kMaxLocalBytes && end <= window_reach();
  if (!fits || (end > array.mapped_bytes && mprotect(start, end, PROT_READ | PROT_WRITE)))
    fail("too much local memory", text("there is no room for %s on %s, of %zu bytes.", name,
                                       line(place_of(CALLER).site).c_str(), size));
  array = {name, start + alignment, size, element, pitch, std::max(end, array.mapped_bytes)};
  char* own = array.first + running->id * pitch;
  poison(own, size);
  return own;
}

// Whether the address is in a local array. If so, the access has been checked.
bool check_local(const void* address, int size, Kind kind, uintptr_t caller) {
  Size declaration = window_of(address) - kBufferWindows;
  if (declaration >= kLocalWindows) return false;
  const LocalArray& array = local_arrays[declaration];
  Size byte = uintptr_t(address) - uintptr_t(array.first) - running->id * array.pitch;
  if (byte >= array.size || byte + size > array.size || uintptr_t(address) & (size - 1)) {
    if (!array.name) return false;
    fail_local(array, address, size, kind, place_of(caller).site);
  }
  return true;
}

}  // namespace tensorir_emulator
