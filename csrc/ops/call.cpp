#include "ops/call.h"

#include "cpu/kernels.h"
#include "cuda/kernels.h"

namespace stepkit::ops {

void Call::refuse_overlap(const Place& first, const Place& second) const {
  if (first.argument == second.argument && first.index == second.index) {
    fail<OverlapError>(first, " overlaps itself, as an expanded view does; ",
                       "expected each element to have its own memory");
  }
  fail<OverlapError>(second, " shares memory with ", first, "; expected targets that do not overlap");
}

void Call::note_gpu(Device device, std::optional<cuda::Stream> stream) {
  must_wait_ |= !stream;
  // 0 and 1 both mean the legacy default stream.
  const cuda::Queue found{device, stream > 1u ? *stream : 0};
  const auto same = [&](const cuda::Queue& q) { return q.device == device && q.stream == found.stream; };
  if (std::none_of(streams_.begin(), streams_.end(), same)) streams_.push_back(found);
}

bool Call::is_asynchronous() const {
  const auto elsewhere = [this](const cuda::Queue& queue) { return queue.device != streams_[0].device; };
  return !uses_cpu_ && !must_wait_ && !streams_.empty() &&
         std::none_of(streams_.begin(), streams_.end(), elsewhere);
}

// On each GPU the work goes to the first stream seen there. Events order it with the other streams.
void Call::run(bool slow, const std::function<void(const Queues&)>& work) {
  Queues queues;
  for (const cuda::Queue& stream : streams_) {
    const auto lead = std::find_if(queues.begin(), queues.end(),
                                   [&](const cuda::Queue& queue) { return queue.device == stream.device; });
    lead == queues.end() ? queues.push_back(stream) : cuda::order_after(*lead, stream.stream);
  }
  allow_other_threads(slow);
  work(queues);
  for (const cuda::Queue& lead : queues) {
    if (must_wait_) cuda::synchronize_stream(lead);
    for (const cuda::Queue& other : streams_) {
      if (!must_wait_ && other.device == lead.device && other.stream != lead.stream)
        cuda::order_after(other, lead.stream);
    }
  }
  allow_other_threads(false);
}

void Call::apply_any(const AnyWork& work, bool slow, const cpu::SideTask& meanwhile) {
  std::exception_ptr failure;
  const auto side_task = [&] {
    if (!meanwhile) return;
    allow_other_threads(false);
    try {
      meanwhile();
    } catch (const std::exception&) {
      failure = std::current_exception();
    }
    allow_other_threads(slow);
  };
  // GPUs first, so that they work while the CPU does.
  run(slow, [&](const Queues& queues) {
    for (const cuda::Queue& queue : queues) cuda::apply(work, queue);
    cpu::apply(work, std::cref(side_task));
  });
  if (failure) std::rethrow_exception(failure);
}

}  // namespace stepkit::ops
