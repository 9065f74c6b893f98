// What a report says of the memory that is in no buffer, and of no known kind.
#pragma once

#include <memory>
#include <string>
#include <vector>

#include "budget/trace.h"

namespace stepkit::budget {

// The call, backward node or layer that some memory is put down to.
struct Maker {
  std::string name;
  uintptr_t layer;
  std::string tensor;  // the type and shape of its largest tensor; empty if that is not known
};

struct Temporary {
  enum Role {
    kResult,    // the maker returned it, and the program still has it
    kInside,    // the maker allocated it, and had not returned it
    kGradient,  // of activations, on its way through backward while the maker ran
    kEarlier,   // it is older than the step, and has no maker
  } role;
  std::shared_ptr<const Maker> maker;
  Bytes bytes;
};

// The temporaries at one op's peak. Steps of one kind share the list.
using Temporaries = std::shared_ptr<const std::vector<Temporary>>;

}  // namespace stepkit::budget
