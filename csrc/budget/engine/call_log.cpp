#include "budget/engine/call_log.h"

#include <unordered_map>
#include <unordered_set>
#include <utility>

namespace stepkit::budget {
namespace {

// The front end's time to log one call, with the views between calls. In real models, whose kernels push the
// host's code out of the caches, that is 18 to 26 us.
constexpr double kLoggingMs = 0.02;
// The front end's time to set up one replay and to hand its outputs over.
constexpr double kReplayOverheadMs = 0.02;
// The time to run a replay under the dispatch mode that supplies a known mask in place of a random draw.
constexpr double kKnownMaskOverheadMs = 0.1;
// A buffer is read for a checksum when it is discarded, and again after its replay.
constexpr int kPassesToCheck = 2;

template <class Items>
auto& item(Items& items, int index) {
  return items[static_cast<size_t>(index)];
}

class CallWriter {
 public:
  CallWriter(const CallLog& log, const std::vector<Id>& buffers, Trace& trace)
      : log_(log), trace_(trace), buffer_of_(log.values.size(), -1) {
    std::unordered_map<Id, int> numbers;
    for (const Id id : buffers) numbers.emplace(id, static_cast<int>(numbers.size()));
    index_.values.assign(buffers.size(), -1);
    for (int v = 0; v < static_cast<int>(log.values.size()); ++v) {
      const auto found = numbers.find(value(v).buffer);
      if (found != numbers.end() && item(index_.values, item(buffer_of_, v) = found->second) < 0)
        item(index_.values, found->second) = v;
      index_.is_lasting.push_back(value(v).is_lasting && item(buffer_of_, v) < 0);
    }
  }

  void add(const CallLog::Entry& call, const std::function<double(const Moment&)>& work_ms) {
    const auto number = static_cast<int>(index_.keys.size());
    index_.keys.push_back(call.key);
    index_.logging_ms += kLoggingMs + (call.mask >= 0 ? pass_ms(call.mask) : 0);
    depth_ = std::min(depth_, call.depth);
    const auto can_be_read = [&](int v) { return value(v).can_be_read && value(v).readable_from <= number; };
    if (call.mask >= 0)
      index_.masks.push_back(
          {can_be_made(call.mask) ? buffer(call.mask) : -1, buffer(call.packed_mask), -1, 0});
    if (call.can_replay && std::all_of(call.reads.begin(), call.reads.end(), can_be_read))
      add_stages(call, work_ms);
    if (call.mask < 0 || !can_be_made(call.mask)) return;
    const double ms = kReplayOverheadMs + (kPassesToCheck + 1) * pass_ms(call.mask);
    push({ms, {buffer(call.packed_mask)}, {buffer(call.mask)}, call.moments.back().op});
  }

  CallIndex finish() { return std::move(index_); }

 private:
  // A replay can stop once it has saved a hidden output. So the call becomes a chain of *stages*: one for
  // each hidden output, and one for the rest. An empty buffer that cannot be held links them in order.
  void add_stages(const CallLog::Entry& call, const std::function<double(const Moment&)>& work_ms) {
    std::vector<int> inputs;
    for (const int v : call.reads) {
      if (!is_free(v) && !std::count(inputs.begin(), inputs.end(), buffer(v))) inputs.push_back(buffer(v));
    }
    if (call.mask >= 0) inputs.push_back(buffer(call.packed_mask));
    Bytes bytes = 0;
    for (int p = 0; p < call.outputs; ++p) bytes += value(call.first_output + p).bytes;
    const int hidden = static_cast<int>(call.moments.size()) - 2;
    double done_ms = work_ms(call.moments.front()) - kReplayOverheadMs;
    for (int s = 0, tie = -1; s <= hidden; ++s) {
      const double now_ms = std::max(done_ms, work_ms(item(call.moments, s + 1)));
      const auto growth = static_cast<Bytes>(call.growth * static_cast<double>(bytes));
      Call stage{now_ms - done_ms,
                 inputs,
                 {},
                 call.moments.back().op,
                 growth,
                 std::exchange(depth_, INT_MAX),
                 s > 0};
      done_ms = now_ms;
      for (int v = call.first_output + s; v < call.first_output + (s < hidden ? s + 1 : call.outputs); ++v) {
        if (v == call.mask) {
          // The stage's measured time went on drawing the mask. A replay takes one pass to unpack it, and one
          // to scale it.
          index_.masks.back().stage = static_cast<int>(trace_.calls.size());
          index_.masks.back().drawing_ms = stage.ms + kPassesToCheck * pass_ms(v);
          stage.ms = kKnownMaskOverheadMs + 2 * pass_ms(v);
        }
        if (v == call.mask || !can_be_made(v)) continue;
        stage.writes.push_back(buffer(v));
        if (value(v).buffer >= 0) stage.ms += kPassesToCheck * pass_ms(v);
        stage.other_bytes = std::max<Bytes>(stage.other_bytes - value(v).bytes, 0);
      }
      if (tie >= 0) stage.reads.push_back(tie);
      if (s < hidden) stage.writes.push_back(tie = add_temporary(0, -1, true));
      if (call.is_last_resort) index_.last_resorts.push_back(static_cast<int>(trace_.calls.size()));
      push(std::move(stage));
    }
  }

  void push(Call call) {
    trace_.calls.push_back(std::move(call));
    index_.sources.push_back(static_cast<int>(index_.keys.size()) - 1);
  }

  double pass_ms(int v) const { return log_.pass_ms_per_byte * static_cast<double>(value(v).bytes); }
  bool can_be_made(int v) {
    return value(v).can_be_made && !is_free(v) && item(index_.values, buffer(v)) == v;
  }
  const CallLog::LoggedValue& value(int v) const { return item(log_.values, v); }
  bool is_free(int v) const {
    return value(v).is_lasting && !value(v).is_overwritten && item(buffer_of_, v) < 0;
  }

  int buffer(int v) {
    int& number = item(buffer_of_, v);
    return number >= 0 ? number : number = add_temporary(value(v).bytes, v, value(v).is_overwritten);
  }

  int add_temporary(Bytes bytes, int v, bool is_overwritten) {
    const int number = static_cast<int>(trace_.sizes.size());
    trace_.sizes.push_back(bytes);
    index_.values.push_back(v);
    if (is_overwritten) trace_.overwritten.push_back(number);
    return number;
  }

  const CallLog& log_;
  Trace& trace_;
  std::vector<int> buffer_of_;  // by value
  CallIndex index_;
  int depth_ = INT_MAX;  // the least since the last call that was added
};

}  // namespace

CallIndex add_calls(const CallLog& log, const std::vector<Id>& buffers,
                    const std::function<double(const Moment&)>& work_ms, Trace& trace) {
  CallWriter writer(log, buffers, trace);
  for (const CallLog::Entry& call : log.calls) writer.add(call, work_ms);
  return writer.finish();
}

Trace without_packed_masks(Trace trace, const CallIndex& index) {
  std::unordered_set<int> dropped;
  for (const CallIndex::Mask& mask : index.masks) dropped.insert({mask.buffer, mask.packed});
  const auto is_dropped = [&](int buffer) { return dropped.count(buffer) > 0; };
  for (Call& call : trace.calls) {
    for (std::vector<int>* buffers : {&call.reads, &call.writes})
      buffers->erase(std::remove_if(buffers->begin(), buffers->end(), is_dropped), buffers->end());
  }
  for (const CallIndex::Mask& mask : index.masks) {
    if (mask.stage < 0) continue;
    Call& stage = item(trace.calls, mask.stage);
    stage.ms = mask.drawing_ms;
    if (mask.buffer < 0) continue;
    stage.writes.push_back(mask.buffer);
    stage.other_bytes = std::max<Bytes>(stage.other_bytes - item(trace.sizes, mask.buffer), 0);
  }
  return trace;
}

void drop_last_resorts(Trace& trace, const CallIndex& index) {
  for (const int call : index.last_resorts) item(trace.calls, call).writes.clear();
}

CallPlan::CallPlan(std::shared_ptr<const CallIndex> of_trace, const Trace& trace, const Plan& plan,
                   bool with_packed_masks)
    : index(std::move(of_trace)),
      packs_masks(with_packed_masks),
      is_replayed(index->keys.size()),
      last_replay(index->keys.size(), -1),
      is_recomputed(index->is_lasting.size()),
      discards(index->is_lasting.size()),
      is_discarded_after_use(trace.sizes.size()) {
  std::vector<int> maker(trace.sizes.size()), last_op(trace.sizes.size(), -1);
  for (size_t c = 0; c < trace.calls.size(); ++c) {
    for (const int buffer : trace.calls[c].writes) item(maker, buffer) = index->sources[c];
  }
  for (size_t op = 0; op < trace.ops.size(); ++op)
    trace.ops[op].for_each_buffer([&](int buffer) { item(last_op, buffer) = static_cast<int>(op); });
  std::vector<char> is_unpacked(trace.sizes.size());  // which takes no replay of the call that drew it
  for (const CallIndex::Mask& mask : index->masks) {
    if (mask.buffer >= 0) item(is_unpacked, mask.buffer) = packs_masks;
  }
  const auto recompute = [&](int buffer) {
    if (!item(is_unpacked, buffer)) item(is_replayed, item(maker, buffer)) = true;
    if (const int v = item(index->values, buffer); v >= 0) item(is_recomputed, v) = true;
  };
  for (const Action& action : plan.actions) {
    const int v = item(index->values, action.buffer);
    if (action.kind == Action::kRecompute)
      recompute(action.buffer),
          item(last_replay, item(maker, action.buffer)) = last_replay_of_all = action.before_op;
    if (v >= 0 && action.kind == Action::kDiscard && action.before_op <= item(last_op, action.buffer))
      ++item(discards, v);
  }
  discards_lingering = !plan.recomputable.empty();
  std::for_each(plan.recomputable.begin(), plan.recomputable.end(), recompute);
  for (const auto& [buffer, until] : trace.lingering) {
    const int v = item(index->values, buffer);
    if (v >= 0 && item(is_recomputed, v))
      item(is_discarded_after_use, buffer) = true, item(discards, v) = INT_MAX;
  }
}

}  // namespace stepkit::budget
