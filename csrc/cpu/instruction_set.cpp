// Finds the instruction sets that the processor runs. This is the one file of csrc/cpu that is
// compiled once: the others are compiled for each instruction set.
#include "cpu/instruction_set.h"

#include <atomic>
#include <stdexcept>

namespace torchcsr::cpu {

namespace baseline {
extern const Kernels<Context> kernels;
}
namespace avx2 {
extern const Kernels<Context> kernels;
}
namespace avx512 {
extern const Kernels<Context> kernels;
}
// Only these kernels gain from its instructions, so it has the others of avx512.
namespace avx512bf16 {
TORCHCSR_FOR_EACH_PACKED_KERNEL(TORCHCSR_KERNEL_DECLARATION)
}

namespace {

// A build for one machine defines TORCHCSR_WITHOUT_<set> for each set that it leaves out.
std::vector<InstructionSet> detect() {
  std::vector<InstructionSet> sets;
#ifndef TORCHCSR_WITHOUT_BASELINE
  sets.push_back({"baseline", &baseline::kernels});
#endif
#ifdef __x86_64__
  // Every processor with AVX2 and FMA also has the F16C and BMI2 that support/target.h asks for.
  if (!__builtin_cpu_supports("avx2") || !__builtin_cpu_supports("fma")) return sets;
#ifndef TORCHCSR_WITHOUT_AVX2
  sets.push_back({"avx2", &avx2::kernels});
#endif
  if (!__builtin_cpu_supports("avx512f") || !__builtin_cpu_supports("avx512bw") ||
      !__builtin_cpu_supports("avx512dq") || !__builtin_cpu_supports("avx512vl")) {
    return sets;
  }
#ifndef TORCHCSR_WITHOUT_AVX512
  sets.push_back({"avx512", &avx512::kernels});
#endif
  if (!__builtin_cpu_supports("avx512vbmi2") || !__builtin_cpu_supports("avx512bf16")) return sets;
#ifndef TORCHCSR_WITHOUT_AVX512BF16
  static Kernels<Context> with_bfloat16 = avx512::kernels;
  with_bfloat16.packed_linear = avx512bf16::packed_linear;
  with_bfloat16.expand = avx512bf16::expand;
  sets.push_back({"avx512bf16", &with_bfloat16});
#endif
#endif
  return sets;
}

std::atomic<const InstructionSet*>& active() {
  static std::atomic<const InstructionSet*> set{&supported_instruction_sets().back()};
  return set;
}

}  // namespace

const std::vector<InstructionSet>& supported_instruction_sets() {
  static const std::vector<InstructionSet> sets = detect();
  return sets;
}

const InstructionSet& active_instruction_set() { return *active(); }

void set_instruction_set(const std::string& name) {
  std::string choices;
  for (const InstructionSet& set : supported_instruction_sets()) {
    if (name == set.name) {
      active() = &set;
      return;
    }
    choices += (choices.empty() ? "" : ", ") + std::string(set.name);
  }
  throw std::invalid_argument("instruction set '" + name +
                              "' is not one that this build runs here: " + choices);
}

}  // namespace torchcsr::cpu
