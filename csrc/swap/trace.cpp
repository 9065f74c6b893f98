#include "swap/trace.h"

#include <cmath>
#include <cstdio>

#include "core/errors.h"

namespace stepkit::swap {
namespace {

constexpr double kLongestOpMs = 1e15;

template <class... Place>
void check_buffers(const Trace& trace, const std::vector<int>& buffers, const Place&... place) {
  for (const int buffer : buffers) {
    if (buffer < 0 || static_cast<size_t>(buffer) >= trace.sizes.size()) {
      throw ValueError(concat(place..., " names buffer ", buffer, ", but sizes has ", trace.sizes.size()));
    }
  }
}

}  // namespace

void check(const Trace& trace) {
  Bytes total = 0;
  for (size_t i = 0; i < trace.sizes.size(); ++i) {
    const Bytes size = trace.sizes[i];
    if (size < 0) throw ValueError(concat("sizes[", i, "] is ", size, "; expected at least 0"));
    if (size >= kUnlimited - total) throw ValueError("sizes add up to 2^60 bytes or more; expected less");
    total += size;
  }
  for (size_t i = 0; i < trace.ops.size(); ++i) {
    const Op& op = trace.ops[i];
    if (!(op.ms >= 0 && op.ms <= kLongestOpMs)) {
      throw ValueError(concat("ops[", i, "].ms is ", op.ms, "; expected a number from 0 to ", kLongestOpMs));
    }
    if (op.other_bytes < 0 || op.other_bytes >= kUnlimited - total) {
      throw ValueError(concat("ops[", i, "].other_bytes is ", op.other_bytes,
                              "; expected at least 0, and under 2^60 together with sizes"));
    }
    check_buffers(trace, op.reads, "ops[", i, "].reads");
    check_buffers(trace, op.writes, "ops[", i, "].writes");
  }
  check_buffers(trace, trace.persistent, "persistent");
}

std::string size_text(Bytes bytes) {
  if (bytes < 1024) return concat(bytes, bytes == 1 ? " byte" : " bytes");
  const char* units[] = {"KiB", "MiB", "GiB", "TiB", "PiB", "EiB"};
  double amount = static_cast<double>(bytes) / 1024;
  int unit = 0;
  for (; amount >= 1024; amount /= 1024) ++unit;
  char text[32];
  std::snprintf(text, sizeof text, "%.*f %s", amount < 10 ? 2 : 1, amount, units[unit]);
  return text;
}

}  // namespace stepkit::swap
