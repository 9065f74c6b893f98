// What it takes to make a value again. For the terms, see budget/engine/call_log.h.
#pragma once

#include <climits>

#include "torch/storage.h"

namespace stepkit::torch {

// Smaller values are not worth a replay, and some kernels leave them unwritten, as attention does its seed.
inline constexpr Bytes kSmallestOutput = 65;

// A call index that is higher than any in a log.
inline constexpr int kNoCall = INT_MAX;

struct Recipe;

struct Value {
  Bytes bytes = 0;
  int64_t version = 0;
  int number = -1;           // in the step's log, once a call there has read or made it
  uint64_t key = 0;          // the same in every step whose calls have been the same so far
  int round = -1;            // the backward passes that had ended when it was last read or made
  bool is_volatile = false;  // it may be written where no version counter sees it
  bool is_saved = false, is_watched = false;
  bool has_alias = false;      // an alias such as `.data`, which has its own version counter
  int readable_from = -1;      // see LiveValues::expose
  int first_reader = kNoCall;  // the first call in the log whose recipe reads it
  int last_resort = -1;       // the call that made it, if that is a last resort and no other kind has read it
  int needed_until = -1;      // the op that the last planned replay which reads or makes it serves
  bool is_abandoned = false;  // see budget/engine/lingering.h
  std::weak_ptr<Handle> handle;
  std::weak_ptr<KeptView> held;  // the view that keeps it for replays, if it is not recomputed

  // These are set only if the plan recomputes the value.
  std::shared_ptr<Recipe> recipe;
  int place = 0;  // among the recipe's outputs
  int discards_left = 0;
};
using ValueRef = std::shared_ptr<Value>;

inline void offer_for_discard(const ValueRef& value) {
  const HandleRef handle = value->handle.lock();
  if (handle && value->recipe && value->discards_left > 0) Storage::of(handle).value = value;
}

// One call, with its tensors taken out.
struct Recipe {
  struct Input {
    ValueRef value;
    std::shared_ptr<KeptView> held;  // null if the value is recomputed
    py::tuple layout;                // dtype, requires_grad, storage offset, shape and strides
  };
  struct Output {
    std::weak_ptr<Value> value;
    bool is_hidden;
    int position;  // among the tensors that the call saves, or those it returns; -1 for its first argument
    Bytes bytes;
  };

  Recipe() = default;
  Recipe(const Recipe&) = delete;
  // A chain of recipes may be too long to be destroyed by recursion.
  ~Recipe() {
    std::vector<ValueRef> last;
    const auto take = [&](Recipe& recipe) {
      for (Input& input : recipe.inputs) last.push_back(std::move(input.value));
    };
    for (take(*this); !last.empty();) {
      const ValueRef value = std::move(last.back());
      last.pop_back();
      if (value.use_count() == 1 && value->recipe.use_count() == 1) take(*value->recipe);
    }
  }

  py::object function, args, kwargs;
  py::object settings = py::none(), generator_state = py::none();  // None if the call does not depend on it
  std::vector<Input> inputs;
  std::vector<Output> outputs;
  bool is_in_place = false, has_gradients = true;
  bool has_own_generator = false;  // its replay can draw without rewinding the program's generator
  Bytes mask_bytes = 0;            // of the call's dropout mask, if the last input is that mask packed
  int64_t order = 0;
  uint64_t key = 0;
  double growth = 1;
  std::shared_ptr<char> alive;  // shared by all recipes in use; see Tape::has_recipes
};

}  // namespace stepkit::torch
