#include "swap/engine/homes.h"

namespace stepkit::swap {
namespace {

constexpr Bytes kAlignment = 512;
constexpr Bytes kHugePage = 2 << 20;

Bytes round_up(Bytes bytes, Bytes unit) { return (bytes + unit - 1) / unit * unit; }

}  // namespace

Home Homes::cut(Bytes bytes, const std::function<Home(Bytes)>& map) {
  auto best = offcuts_.lower_bound(bytes);
  if (best == offcuts_.end()) {
    const Bytes size = round_up(bytes, kHugePage);
    best = offcuts_.emplace(size, map(size));
    capacity_ += size;
  }
  const auto piece = offcuts_.extract(best);
  if (piece.key() > bytes)
    offcuts_.emplace(piece.key() - bytes, Home(piece.mapped(), piece.mapped().get() + bytes));
  return piece.mapped();
}

Home Homes::take(Bytes bytes, const std::function<Home(Bytes)>& map) {
  bytes = round_up(bytes, kAlignment);
  Home piece;
  {
    const std::lock_guard lock(spare_->mutex);
    if (std::vector<Home>& same = spare_->by_size[bytes]; !same.empty()) {
      piece = std::move(same.back());
      same.pop_back();
    }
  }
  if (!piece) piece = cut(bytes, map);
  return {piece.get(), [piece, bytes, shelf = std::weak_ptr(spare_)](char*) {
            if (const std::shared_ptr<Spare> spare = shelf.lock()) {
              const std::lock_guard lock(spare->mutex);
              spare->by_size[bytes].push_back(piece);
            }
          }};
}

}  // namespace stepkit::swap
