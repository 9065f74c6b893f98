// See core/checksum.h.
#pragma once

#include "core/checksum.h"

namespace stepkit::cpu {

// Of at most one piece, in the calling thread.
uint64_t checksum_of_piece(Address data, int64_t bytes);
// One checksum of any number of pieces.
uint64_t checksum_of(Address data, int64_t bytes);

}  // namespace stepkit::cpu
