// Adds up the sizes of Python objects for as long as they live.
#pragma once

#include <unordered_map>

#include "python/callable.h"

namespace stepkit::python {

// An *account* is a key under which sizes are totalled; each object is in one. The GIL guards the ledger.
class Ledger {
 public:
  explicit Ledger(std::function<void(int64_t change)> on_change = {}) : on_change_(std::move(on_change)) {}
  Ledger(const Ledger&) = delete;

  void enter(py::handle object, int64_t bytes, int64_t account) {
    auto found = entries_.find(object.ptr());
    if (found == entries_.end()) {
      WeakRef life(object, [this, object] { remove(object); });
      found = entries_.emplace(object.ptr(), Entry{std::move(life), 0, account}).first;
    }
    Entry& entry = found->second;
    if (entry.bytes == bytes && entry.account == account) return;
    add(entry.account, -entry.bytes);
    add(entry.account = account, entry.bytes = bytes);
  }

  void remove(py::handle object) {
    if (const auto gone = entries_.extract(object.ptr())) add(gone.mapped().account, -gone.mapped().bytes);
  }

  bool has(py::handle object) const { return entries_.count(object.ptr()); }
  int64_t total(int64_t account) const { return totals_.count(account) ? totals_.at(account) : 0; }
  int64_t total() const { return total_; }
  const std::unordered_map<int64_t, int64_t>& totals() const { return totals_; }

 private:
  struct Entry {
    WeakRef life;
    int64_t bytes, account;
  };

  void add(int64_t account, int64_t change) {
    total_ += change;
    if ((totals_[account] += change) == 0) totals_.erase(account);
    if (on_change_) on_change_(change);
  }

  std::function<void(int64_t)> on_change_;
  std::unordered_map<PyObject*, Entry> entries_;
  std::unordered_map<int64_t, int64_t> totals_;
  int64_t total_ = 0;
};

}  // namespace stepkit::python
