#include "budget/trace.h"

#include <cmath>
#include <cstdio>
#include <utility>

#include "core/errors.h"

namespace stepkit::budget {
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

template <class Work>
void check_work(const Trace& trace, const Work& work, Bytes total, const char* list, size_t i) {
  if (!(work.ms >= 0 && work.ms <= kLongestOpMs))
    throw ValueError(
        concat(list, "[", i, "].ms is ", work.ms, "; expected a number from 0 to ", kLongestOpMs));
  if (work.other_bytes < 0 || work.other_bytes >= kUnlimited - total) {
    throw ValueError(concat(list, "[", i, "].other_bytes is ", work.other_bytes,
                            "; expected at least 0, and under 2^60 together with sizes"));
  }
  check_buffers(trace, work.reads, list, "[", i, "].reads");
  check_buffers(trace, work.writes, list, "[", i, "].writes");
}

void check_calls(const Trace& trace, Bytes total) {
  std::vector<char> is_known(trace.sizes.size());
  int op = 0;
  for (size_t i = 0; i < trace.calls.size(); ++i) {
    const Call& call = trace.calls[i];
    check_work(trace, call, total, "calls", i);
    if (call.op < op || static_cast<size_t>(call.op) >= trace.ops.size()) {
      throw ValueError(concat("calls[", i, "].op is ", call.op, "; expected calls in order, and one of the ",
                              trace.ops.size(), " ops"));
    }
    op = call.op;
    for (const int buffer : call.reads) is_known[static_cast<size_t>(buffer)] = true;
    for (const int buffer : call.writes) {
      if (std::exchange(is_known[static_cast<size_t>(buffer)], true)) {
        throw ValueError(concat("calls[", i, "] writes buffer ", buffer,
                                ", which a call has used before; give its new contents a new buffer"));
      }
    }
  }
  check_buffers(trace, trace.overwritten, "overwritten");
  std::vector<char> is_lasting(trace.sizes.size());
  const auto lasts = [&](int buffer) { is_lasting[static_cast<size_t>(buffer)] = true; };
  std::for_each(trace.persistent.begin(), trace.persistent.end(), lasts);
  for (const Op& each : trace.ops) each.for_each_buffer(lasts);
  for (const int buffer : trace.overwritten) {
    if (is_lasting[static_cast<size_t>(buffer)])
      throw ValueError(concat("overwritten names buffer ", buffer, "; expected one that only calls use"));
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
    check_work(trace, op, total, "ops", i);
    if (op.other_at_start < 0 || op.other_at_start > op.other_bytes) {
      throw ValueError(concat("other_at_start[", i, "] is ", op.other_at_start, "; expected from 0 to ops[",
                              i, "].other_bytes"));
    }
  }
  check_buffers(trace, trace.persistent, "persistent");
  check_calls(trace, total);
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

}  // namespace stepkit::budget
