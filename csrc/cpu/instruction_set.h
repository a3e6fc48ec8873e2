// The choice, at run time, among the builds of the CPU kernels.
#pragma once

#include <string>
#include <vector>

#include "common/kernels.h"
#include "cpu/context.h"

namespace torchcsr::cpu {

struct InstructionSet {
  const char* name;
  const Kernels<Context>* kernels;
};

// The instruction sets of this build that this processor runs, slowest first. If a build for one
// machine has been moved to another there may be none, and nothing below may then be called.
const std::vector<InstructionSet>& supported_instruction_sets();

// The instruction set that calls use: the fastest, unless set_instruction_set has chosen another.
const InstructionSet& active_instruction_set();

// Makes the named instruction set the active one. Throws std::invalid_argument for a name that is
// not supported.
void set_instruction_set(const std::string& name);

}  // namespace torchcsr::cpu
