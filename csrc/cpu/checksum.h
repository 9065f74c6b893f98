// See core/checksum.h.
#pragma once

#include "core/checksum.h"

namespace stepkit::cpu {

// Of at most one piece, in the calling thread.
uint64_t checksum_of_piece(Address data, int64_t bytes);
// One checksum of any number of pieces.
uint64_t checksum_of(Address data, int64_t bytes, uint64_t (*of_piece)(Address, int64_t) = checksum_of_piece);

}  // namespace stepkit::cpu
