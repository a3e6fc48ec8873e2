// The size of the processor's last-level cache. Kernels choose by it how they fetch and store, and
// never what they compute.
#pragma once

#include <atomic>
#include <cstdint>
#include <cstdio>

#include "cpu/tuning.h"

namespace torchcsr::cpu {

// Linux lists the cache that one core can reach. sysconf adds up all of an EPYC's chiplets.
inline int64_t read_cache_bytes() {
  long kibibytes = 0;
  if (std::FILE* file = std::fopen("/sys/devices/system/cpu/cpu0/cache/index3/size", "r")) {
    if (std::fscanf(file, "%ldK", &kibibytes) != 1) kibibytes = 0;
    std::fclose(file);
  }
  return kibibytes > 0 ? int64_t{kibibytes} << 10 : kAssumedCacheBytes;
}

// Tests lower it, so that small operands take the paths of large ones.
inline std::atomic<int64_t> cache_bytes{read_cache_bytes()};

// Whether so many bytes are more than this share of the cache.
inline bool outgrows_cache(double bytes, double share) {
  return bytes > share * cache_bytes.load(std::memory_order_relaxed);
}

}  // namespace torchcsr::cpu
