// Scratch memory, and hints to the memory system.
#pragma once

#include <cstdint>
#include <memory>
#include <new>

#ifdef __linux__
#include <sys/mman.h>
#endif

namespace torchcsr::cpu {

inline constexpr int kCacheLine = 64;

// Asks for the range to be backed by huge pages. Fresh memory faults once a page, which with small
// pages costs more than a kernel's own work. Only Linux takes the hint.
inline void prefer_huge_pages([[maybe_unused]] void* data, [[maybe_unused]] int64_t bytes) {
#ifdef MADV_HUGEPAGE
  constexpr uintptr_t kHugePage = 2 << 20;
  const auto address = reinterpret_cast<uintptr_t>(data);
  const uintptr_t begin = (address + kHugePage - 1) & ~(kHugePage - 1);
  const uintptr_t end = (address + bytes) & ~(kHugePage - 1);
  if (begin < end) madvise(reinterpret_cast<void*>(begin), end - begin, MADV_HUGEPAGE);
#endif
}

// An uninitialised array that starts on a cache line.
template <class T>
class Scratch {
 public:
  explicit Scratch(int64_t size) {
    if (size == 0) return;
    data_.reset(static_cast<T*>(::operator new(size * sizeof(T), std::align_val_t{kCacheLine})));
    prefer_huge_pages(data_.get(), size * sizeof(T));
  }

  T* data() const { return data_.get(); }
  T& operator[](int64_t index) const { return data_.get()[index]; }

 private:
  struct Delete {
    void operator()(T* data) const { ::operator delete(data, std::align_val_t{kCacheLine}); }
  };
  std::unique_ptr<T, Delete> data_;
};

// By way of an integer, since an empty array's pointer may be null.
__attribute__((always_inline)) inline const void* address_after(const void* data, int64_t bytes) {
  return reinterpret_cast<const void*>(reinterpret_cast<uintptr_t>(data) + bytes);
}

// Starts to fetch a cache line for each `step` bytes. The address need not be valid.
__attribute__((always_inline)) inline void prefetch(const void* data, int64_t bytes,
                                                    int step = kCacheLine) {
  for (int64_t offset = 0; offset < bytes; offset += step) {
    __builtin_prefetch(address_after(data, offset));
  }
}

// Like `prefetch`, but into the second-level cache, which has room for many more misses at once.
__attribute__((always_inline)) inline void prefetch_far(const void* data, int64_t bytes) {
  for (int64_t offset = 0; offset < bytes; offset += kCacheLine) {
    __builtin_prefetch(address_after(data, offset), 0, 2);
  }
}

}  // namespace torchcsr::cpu
