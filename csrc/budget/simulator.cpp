#include "budget/simulator.h"

#include <algorithm>
#include <utility>

#include "core/errors.h"

namespace stepkit::budget {
namespace {

class Simulator {
 public:
  Simulator(const Trace& trace, Limits limits, Link link)
      : trace_(trace), limits_(limits), link_(link), buffers_(trace.sizes.size()) {
    for (size_t i = 0; i < buffers_.size(); ++i) buffers_[i].size = trace.sizes[i];
    for (const int index : trace.persistent) at(index).persistent = true;
    for (int i = 0; i < ops(); ++i) {
      for (const int index : op(i).writes) at(index).ever_written = true;
      for (Buffer* buffer : used_by(i)) buffer->last_op = i;
    }
    for (const int index : trace.overwritten) at(index).overwritten = true;
    for (const Call& call : trace.calls) {
      for (const int index : call.writes) at(index).maker = &call;
      for (const int index : call.reads) at(index).last_read_in = call.op;
    }
  }

  Timeline run(const Plan& plan) {
    start(plan);
    auto next = plan.actions.begin();
    const auto is_due = [&](Next action) {
      return action != plan.actions.end() && action->before_op == position_;
    };
    for (position_ = 0; position_ <= ops(); ++position_) {
      while (true) {
        Next work = next;
        while (is_due(work) && work->kind != Action::kRecompute) ++work;
        const Call* const call = is_due(work) ? at(work->buffer).maker : nullptr;
        require(call || !is_due(work), "a buffer is recomputed that no call makes");
        const std::vector<Buffer*> used = call ? distinct(call->reads, {}) : used_by(position_);
        for (Buffer* buffer : used) end_prefetch(*buffer);
        for (; next != work; ++next) issue(*next, used);
        if (!call) {
          if (position_ < ops()) compute(used);
          break;
        }
        std::vector<Buffer*> wanted;
        for (; is_due(next) && next->kind == Action::kRecompute && at(next->buffer).maker == call; ++next)
          wanted.push_back(&at(next->buffer));
        replay(*call, used, wanted);
      }
    }
    require(next == plan.actions.end(), "an action is out of order or past the last op");
    for (const Buffer& buffer : buffers_) {
      require(buffer.resident == buffer.resident_at_start && !buffer.held,
              "the plan does not end as it starts");
    }
    result_.total_ms = std::max({now_, out_free_, in_free_});
    result_.stall_ms += result_.total_ms - last_op_end_;
    return std::move(result_);
  }

 private:
  using Next = std::vector<Action>::const_iterator;

  struct Buffer {
    Bytes size = 0;
    bool persistent = false;
    bool ever_written = false;
    int last_op = -1;
    bool overwritten = false;
    const Call* maker = nullptr;
    int last_read_in = -1;  // the op of the last call that reads it
    bool resident_at_start = false;
    bool alive = false;  // between its first op and its last
    bool held = false;   // kept after the program is done with it, until a kDiscard
    bool resident = false;
    bool on_host = false;
    bool ahead = false;  // prefetched and not yet used
    double copied_out_at = 0;
    double copied_in_at = 0;
  };

  int ops() const { return static_cast<int>(trace_.ops.size()); }
  const Op& op(int index) const { return trace_.ops[static_cast<size_t>(index)]; }

  template <class... Fault>
  void require(bool rule, const Fault&... fault) const {
    if (!rule) throw ValueError(concat("invalid plan, at op ", position_, ": ", fault...));
  }

  Buffer& at(int index) {
    require(index >= 0 && static_cast<size_t>(index) < buffers_.size(), "there is no buffer ", index);
    return buffers_[static_cast<size_t>(index)];
  }

  std::vector<Buffer*> used_by(int index) {
    return index == ops() ? std::vector<Buffer*>() : distinct(op(index).reads, op(index).writes);
  }

  std::vector<Buffer*> distinct(const std::vector<int>& reads, const std::vector<int>& writes) {
    std::vector<Buffer*> used;
    for (const int buffer : reads) used.push_back(&at(buffer));
    for (const int buffer : writes) used.push_back(&at(buffer));
    std::sort(used.begin(), used.end());
    used.erase(std::unique(used.begin(), used.end()), used.end());
    return used;
  }

  void start(const Plan& plan) {
    for (const int index : plan.resident_at_start) {
      require(at(index).persistent, "buffer ", index, " is resident at the start, but not persistent");
      at(index).resident_at_start = true;
    }
    // A buffer fetched after its last use starts the next repetition as a prefetch.
    std::vector<char> is_replayed_later(buffers_.size());
    for (auto action = plan.actions.rbegin(); action != plan.actions.rend(); ++action) {
      Buffer& buffer = at(action->buffer);
      if (action->kind == Action::kRecompute && buffer.maker) {
        for (const int index : buffer.maker->reads) is_replayed_later[static_cast<size_t>(index)] = true;
      }
      if (action->kind == Action::kCopyIn && buffer.resident_at_start && action->before_op > buffer.last_op &&
          !is_replayed_later[static_cast<size_t>(action->buffer)])
        begin_prefetch(buffer);
    }
    for (Buffer& buffer : buffers_) {
      if (!buffer.persistent) continue;
      buffer.alive = true;
      buffer.resident = buffer.resident_at_start;
      buffer.on_host = !buffer.resident || !buffer.ever_written;
      alive_bytes_ += buffer.size;
      resident_bytes_ += buffer.resident ? buffer.size : 0;
    }
    result_.unswapped_peak_bytes = alive_bytes_;
    check_peak(0);
  }

  void begin_prefetch(Buffer& buffer) {
    if (!std::exchange(buffer.ahead, true)) ahead_bytes_ += buffer.size;
    require(ahead_bytes_ <= limits_.prefetch, ahead_bytes_, " bytes are fetched ahead of their use");
  }

  void end_prefetch(Buffer& buffer) {
    if (std::exchange(buffer.ahead, false)) ahead_bytes_ -= buffer.size;
  }

  void check_peak(Bytes other_bytes) {
    result_.peak_bytes = std::max(result_.peak_bytes, resident_bytes_ + other_bytes);
    require(result_.peak_bytes <= limits_.budget, result_.peak_bytes, " bytes overrun the budget");
  }

  double transfer(bool outward, Bytes size) {
    double& free = outward ? out_free_ : in_free_;
    const double start = std::max(now_, free);
    free = start + (outward ? link_.out_ms(size) : link_.in_ms(size));
    result_.copies.push_back({outward, start, free, size});
    return free;
  }

  void issue(const Action& action, const std::vector<Buffer*>& used_next) {
    Buffer& buffer = at(action.buffer);
    if (action.kind == Action::kHold) return hold(buffer);
    require(buffer.alive || buffer.held, "buffer ", action.buffer, " is moved outside its life");
    if (action.kind == Action::kDiscard) return discard(buffer);
    require(limits_.may_swap, "buffer ", action.buffer, " is moved, although swapping is off");
    if (action.kind == Action::kCopyIn) {
      require(!buffer.resident, "buffer ", action.buffer, " is copied in while resident");
      require(buffer.on_host, "buffer ", action.buffer, " is copied in without a good host copy");
      buffer.resident = true;
      resident_bytes_ += buffer.size;
      check_peak(0);
      if (!std::binary_search(used_next.begin(), used_next.end(), &buffer)) begin_prefetch(buffer);
      buffer.copied_in_at = transfer(false, buffer.size);
      return;
    }
    require(buffer.resident, "buffer ", action.buffer, " is moved out while absent");
    require(buffer.copied_in_at <= now_, "buffer ", action.buffer, " is moved out while on its way in");
    if (action.kind == Action::kCopyOut) {
      buffer.copied_out_at = transfer(true, buffer.size);
      buffer.on_host = true;
      result_.moved_bytes += buffer.size;
    } else {
      require(buffer.on_host, "buffer ", action.buffer, " is released without a good host copy");
      now_ = std::max(now_, buffer.copied_out_at);
      buffer.resident = false;
      resident_bytes_ -= buffer.size;
      end_prefetch(buffer);
    }
  }

  ptrdiff_t number(const Buffer& buffer) const { return &buffer - buffers_.data(); }

  // A temporary can be held only while the program has it: from the op that makes it to the last op in which
  // a call reads it.
  void hold(Buffer& buffer) {
    require(!buffer.persistent && !buffer.held && !buffer.overwritten, "buffer ", number(buffer),
            " cannot be held");
    const bool is_temporary = buffer.last_op < 0;
    require(position_ <= (is_temporary ? buffer.last_read_in : buffer.last_op), "buffer ", number(buffer),
            " is held after the program has let go of it");
    buffer.held = true;
    if (!is_temporary) return;
    require(!buffer.maker || buffer.maker->op <= position_, "buffer ", number(buffer), " is held too early");
    buffer.resident = true;
    resident_bytes_ += buffer.size;
  }

  void discard(Buffer& buffer) {
    require(buffer.resident && !buffer.persistent, "buffer ", number(buffer), " cannot be discarded");
    require(buffer.copied_in_at <= now_ && (!buffer.on_host || buffer.copied_out_at <= now_), "buffer ",
            number(buffer), " is discarded while it is being copied");
    buffer.resident = buffer.on_host = buffer.held = false;
    resident_bytes_ -= buffer.size;
    end_prefetch(buffer);
  }

  // All of the call's outputs take memory while it runs. Only the `wanted` outputs stay resident afterwards.
  void replay(const Call& call, const std::vector<Buffer*>& inputs, const std::vector<Buffer*>& wanted) {
    require(call.op < position_ && position_ < ops(), "a call is replayed before it has run, or too late");
    for (const Buffer* input : inputs) {
      const bool is_still_the_programs = !input->alive && input->last_op >= position_;
      require(input->resident || is_still_the_programs, "buffer ", number(*input),
              " is replayed from while absent");
      now_ = std::max(now_, input->copied_in_at);
    }
    if (!call.is_later_stage) kept_of_call_.clear();
    Bytes kept = 0;
    for (const Buffer* output : kept_of_call_) kept += output->resident ? output->size : 0;
    kept_of_call_.insert(kept_of_call_.end(), wanted.begin(), wanted.end());
    Bytes besides = op(position_).other_at_start + call.other_bytes_besides(kept);
    for (const int index : call.writes) besides += at(index).size;
    check_peak(besides);
    result_.stall_ms += now_ - last_op_end_;
    result_.replays.push_back(
        {now_, now_ + call.ms, resident_bytes_ + besides, alive_bytes_ + op(position_).other_at_start});
    result_.recompute_ms += call.ms;
    last_op_end_ = now_ += call.ms;
    for (Buffer* output : wanted) {
      require(!output->resident && !output->on_host && (output->alive || output->last_op < position_),
              "buffer ", number(*output), " is recomputed, although it has its contents");
      output->resident = true;
      output->held = !output->alive;
      resident_bytes_ += output->size;
      result_.recomputed_bytes += output->alive ? output->size : 0;
    }
  }

  void compute(const std::vector<Buffer*>& used) {
    const Op& current = op(position_);
    Bytes needed = current.other_bytes;
    for (Buffer* buffer : used) {
      if (!std::exchange(buffer->alive, true)) {
        buffer->resident = true;
        resident_bytes_ += buffer->size;
        alive_bytes_ += buffer->size;
      }
      require(buffer->resident, "buffer ", number(*buffer), " is used while absent");
      now_ = std::max(now_, buffer->copied_in_at);
      needed += buffer->size;
    }
    check_peak(current.other_bytes);
    for (const int index : current.writes) at(index).on_host = false;

    result_.stall_ms += now_ - last_op_end_;
    result_.ops.push_back(
        {now_, now_ + current.ms, resident_bytes_ + current.other_bytes, alive_bytes_ + current.other_bytes});
    result_.unswapped_peak_bytes = std::max(result_.unswapped_peak_bytes, result_.ops.back().unswapped_bytes);
    result_.min_budget = std::max(result_.min_budget, needed);
    last_op_end_ = now_ += current.ms;

    for (Buffer* buffer : used) {
      if (buffer->persistent || buffer->last_op != position_) continue;
      buffer->alive = false;
      alive_bytes_ -= buffer->size;
      if (buffer->held) continue;
      require(!buffer->on_host || buffer->copied_out_at <= now_, "a buffer dies while on its way out");
      buffer->resident = buffer->on_host = false;
      resident_bytes_ -= buffer->size;
    }
  }

  const Trace& trace_;
  Limits limits_;
  Link link_;
  std::vector<Buffer> buffers_;
  std::vector<const Buffer*> kept_of_call_;  // outputs kept so far by the stages of the latest replay
  Timeline result_;
  int position_ = 0;
  double now_ = 0;
  double last_op_end_ = 0;
  double out_free_ = 0;
  double in_free_ = 0;
  Bytes alive_bytes_ = 0;
  Bytes resident_bytes_ = 0;
  Bytes ahead_bytes_ = 0;
};

}  // namespace

Timeline simulate(const Trace& trace, const Plan& plan, Limits limits, Link link) {
  return Simulator(trace, limits, link).run(plan);
}

}  // namespace stepkit::budget
