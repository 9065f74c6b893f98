// Which cards can run the code that a build contains.
#pragma once

#include <sstream>
#include <string>

namespace stepkit::cuda {

enum class Support { kNone, kByPtx, kByMachineCode };

// `architectures` is a list as CMake has it, such as "75-real, 90a, 120-virtual". An entry with neither
// "-real" nor "-virtual" stands for both machine code and PTX, which the driver compiles.
inline Support support_for(const std::string& architectures, int major, int minor) {
  Support best = Support::kNone;
  std::istringstream list(architectures);
  for (std::string entry; std::getline(list, entry, ',');) {
    size_t digits = 0;
    const int number = std::stoi(entry, &digits), card = 10 * major + minor;
    const bool in_family = number / 10 == major && number <= card;
    // Code for "90a" runs on that card alone, and code for "100f" within its family.
    const char suffix = entry[digits];
    const bool ptx_runs = suffix == 'a' ? number == card : suffix == 'f' ? in_family : number <= card;
    if (ptx_runs && in_family && entry.find("-virtual") == std::string::npos) return Support::kByMachineCode;
    if (ptx_runs && entry.find("-real") == std::string::npos) best = Support::kByPtx;
  }
  return best;
}

}  // namespace stepkit::cuda
