// AdamW's update of one block of a parameter, written once for both back ends.
//
// A Team is the lanes that work on a block together: a SIMD vector, or a warp. Each lane takes kParts values.
//   Floats, Words       A float or a uint32 in each lane.
//   words, floats       The same bits as the other type.
//   from_signed, truncated   The same values as the other type.
//   root, largest       The square root; the maximum over the lanes.
//   index(part)         Each lane's position in the block. It grows by kPartsApart with each part.
//   Array<S>(address, count)   A block of S, with zeros from `count` on. It has get(part) and set(part,
//                       values), in Words for bytes and else in Floats, and flush(), which ends the writing.
//                       A 16-bit S can also be set to the bits in Words.
//   store_scales(address, scales)   One lane stores them.
#pragma once

#include "core/codes.h"

namespace stepkit::adamw {

inline constexpr int kBlock = 128;  // values that share their scales at 8 bits

// One parameter's arrays, all dense and in the same order. 0 is an array that it does not have.
struct Tensors {
  Address weight, gradient, first_moment, second_moment;
  Address scales;      // with these, the moments are bytes; without, float32
  Address correction;  // int8, for a 16-bit weight
  Address average;     // float32
  bool wide_gradient;  // float32 beside a 16-bit weight
};

// What the host cannot know without waiting for a GPU is in `controls`, an array of float64 on the device.
enum Control { kGradientFactor, kAverageWeight, kControls };  // a factor of NaN skips the step

struct Settings {
  double rate;
  int rate_control;  // if not 0, the control that replaces `rate`
  double beta1, beta2, eps, weight_decay;
  Address step = 0;  // a float32: the steps taken so far
};

struct Parameter {
  Tensors tensors;
  Settings settings;
};

// All that is the same for each element of a parameter in one step.
struct Coefficients {
  uint32_t step;                  // 0 if it is skipped
  float factor, tiny_factor;      // the gradient's, in two parts, since float32 may not hold their product
  float first_rate, second_rate;  // 1 - beta
  float keep, step_size, root_factor, eps;
  float average_weight_from_end;  // as in Lerp
  int32_t average_from_weight;
};

// Counts the step, unless it is skipped.
STEPKIT_INLINE Coefficients begin_step(const Settings& settings, const double* controls) {
  const double factor = controls[kGradientFactor], average_weight = controls[kAverageWeight];
  if (factor != factor) return {};
  float& counter = *reinterpret_cast<float*>(settings.step);
  // A float32 stops counting at 2^24, and rounding needs a number that changes.
  counter = counter < 0x1p24f ? counter + 1 : 0x1p23f;
  const double step = counter, rate = settings.rate_control ? controls[settings.rate_control] : settings.rate;
  const bool is_tiny = factor < FLT_MIN, from_weight = average_weight >= 0.5;
  return {static_cast<uint32_t>(step),
          static_cast<float>(is_tiny ? factor * 0x1p100 : factor),
          is_tiny ? 0x1p-100f : 1,
          static_cast<float>(1 - settings.beta1),
          static_cast<float>(1 - settings.beta2),
          static_cast<float>(1 - rate * settings.weight_decay),
          static_cast<float>(rate / -expm1(step * log(settings.beta1))),
          static_cast<float>(1 / sqrt(-expm1(step * log(settings.beta2)))),
          static_cast<float>(settings.eps),
          static_cast<float>(from_weight ? average_weight - 1 : average_weight),
          from_weight};
}

// Values are rounded up or down at random, so that changes smaller than a code's width add up. The random
// numbers are multiples of irrational ones, which spread evenly over an element's steps and need no state.
template <class Team>
struct Dither {
  static constexpr uint32_t kWeight = 0x9e3779b9, kFirstMoment = 0x6a09e667, kSecondMoment = 0xbb67ae85;
  uint32_t first_index, step;

  // Its upper bits are the best.
  STEPKIT_TEAM_INLINE typename Team::Words operator()(int part, uint32_t purpose) const {
    constexpr uint32_t kPerElement = 0xc13fa9a9;
    const auto offset = static_cast<uint32_t>(part * Team::kPartsApart);  // so one product serves all parts
    return Team::index(0) * kPerElement + ((first_index + offset) * kPerElement + step * purpose);
  }
};

template <class V>
STEPKIT_TEAM_INLINE V maximum(V a, V b) {
  return a > b ? a : b;
}

template <class S>
STEPKIT_TEAM_INLINE Address element(Address array, int64_t index) {
  return array + static_cast<Address>(index) * sizeof(S);
}

// A weight as a float32. For a 16-bit one, the correction is the next 8 bits of its mantissa, with a sign,
// so that the weight itself is the nearest 16-bit value.
template <class Team, class S>
class Weights {
  using Floats = typename Team::Floats;
  using Words = typename Team::Words;
  static constexpr bool kCorrected = sizeof(S) == 2;
  // Divided by kUnit, an S is a float32 whose last kSpare bits are zero, subnormal values included.
  static constexpr float kUnit = std::is_same_v<S, Float16> ? 0x1p112f : 1;
  static constexpr int kSpare = std::is_same_v<S, Float16> ? 13 : 16, kLost = kSpare - 8;

 public:
  STEPKIT_TEAM_INLINE Weights(const Tensors& tensors, int64_t first, int count)
      : weights_(element<S>(tensors.weight, first), count),
        corrections_(element<int8_t>(tensors.correction, first), kCorrected ? count : 0) {}

  STEPKIT_TEAM_INLINE Floats get(int part) const {
    const Floats stored = weights_.get(part);
    if constexpr (!kCorrected) return stored;
    Floats exact = Team::floats(Team::words(stored * (1 / kUnit)) + (corrections_.get(part) << kLost));
    // A GPU's arithmetic gives the NaN with all bits set, which a correction would carry over into a number.
    if constexpr (std::is_same_v<S, Float16>) exact = stored == stored ? exact : stored;
    // A weight that the user has set to 0 or infinity may still have an old correction.
    return exact == exact ? exact * kUnit : stored;
  }

  // Returns the weight as it is stored.
  STEPKIT_TEAM_INLINE Floats set(int part, Floats value, [[maybe_unused]] const Dither<Team>& dither) {
    if constexpr (kCorrected) {
      const Words kept =
          (Team::words(value * (1 / kUnit)) + (dither(part, dither.kWeight) >> (32 - kLost))) >> kLost;
      corrections_.set(part, kept);
      value = value == value ? Team::floats((kept + 128u) >> 8 << kSpare) * kUnit : value;
    }
    if constexpr (std::is_same_v<S, BFloat16>) {
      weights_.set(part, Team::words(value) >> 16);  // it needs no rounding, and a NaN is a quiet one
    } else {
      weights_.set(part, value);
    }
    return value;
  }

  STEPKIT_TEAM_INLINE void flush() {
    weights_.flush();
    if constexpr (kCorrected) corrections_.flush();
  }

 private:
  typename Team::template Array<S> weights_;
  typename Team::template Array<int8_t> corrections_;
};

template <class Team>
class FloatMoments {
  using Floats = typename Team::Floats;

 public:
  STEPKIT_TEAM_INLINE FloatMoments(const Tensors& tensors, int64_t first, int count)
      : first_(element<float>(tensors.first_moment, first), count),
        second_(element<float>(tensors.second_moment, first), count) {}

  STEPKIT_TEAM_INLINE void get(int part, Floats& m, Floats& v) const {
    m = first_.get(part), v = second_.get(part);
  }
  STEPKIT_TEAM_INLINE void set(int part, Floats m, Floats v) { first_.set(part, m), second_.set(part, v); }
  STEPKIT_TEAM_INLINE void flush(const Dither<Team>&) { first_.flush(), second_.flush(); }

 private:
  typename Team::template Array<float> first_, second_;
};

struct Scales {
  uint32_t grid;  // the second moment's: base << 5 | shift
  float step;     // between the first moment's codes
};

// The second moment's code c stands for the float32 whose bits are (base + c) << shift, and code 0 for 0.
// That is a logarithmic grid, as fine as the block's range allows. Below it a value is rounded up, never to
// zero, so that a step can only get smaller. The first moment is divided by a power of two near the second's
// root, which makes all of a block's about as large, and is then stored in even steps.
template <class Team>
class ByteMoments {
  using Floats = typename Team::Floats;
  using Words = typename Team::Words;
  static constexpr uint32_t kFinest = 12, kCoarsest = 20;  // shifts: 2,048 and 8 codes to a power of two

 public:
  STEPKIT_TEAM_INLINE ByteMoments(const Tensors& tensors, int64_t first, int count)
      : first_(element<int8_t>(tensors.first_moment, first), count),
        second_(element<uint8_t>(tensors.second_moment, first), count),
        scales_at_(element<Scales>(tensors.scales, first / kBlock)),
        old_(*reinterpret_cast<const Scales*>(scales_at_)) {}

  STEPKIT_TEAM_INLINE void get(int part, Floats& m, Floats& v) const {
    const Words code = second_.get(part);
    const Words bits = code == 0 ? code : (code + (old_.grid >> 5)) << (old_.grid & 31);
    v = Team::floats(bits);
    m = Team::from_signed(first_.get(part)) * old_.step * Team::floats(((bits >> 24) + 64u) << 23);
  }

  STEPKIT_TEAM_INLINE void set(int part, Floats m, Floats v) {
    m_[part] = m, v_[part] = Team::words(v);
    highest_ = maximum(highest_, v_[part]);
    minus_lowest_ = maximum(minus_lowest_, 0u - v_[part]);  // which leaves out zeros
  }

  STEPKIT_TEAM_INLINE void flush(const Dither<Team>& dither) {
    const uint32_t highest = Team::largest(highest_), range = highest + Team::largest(minus_lowest_);
    const uint32_t needed = bit_length(range / 253 | 1u << (kFinest - 1));
    const uint32_t shift = needed < kCoarsest ? needed : kCoarsest;
    const uint32_t base = maximum((highest + (1u << shift) - 1) >> shift, 255u) - 255;
    Words largest{};
    STEPKIT_UNROLL_ON_GPU
    for (int part = 0; part < Team::kParts; ++part) {
      const Words rounded = (v_[part] + (dither(part, dither.kSecondMoment) >> (32 - shift))) >> shift;
      const Words level = maximum(rounded, Words{} + (base + 1));
      second_.set(part, v_[part] == 0 ? v_[part] : level - base);
      const Words bits = v_[part] == 0 ? v_[part] : level << shift;
      m_[part] *= Team::floats((190u - (bits >> 24)) << 23);
      largest = maximum(largest, Team::words(m_[part]) & 0x7fffffffu);
    }
    const float most = float_of(Team::largest(largest));
    const float codes_per_unit = most < 0x1p-100f ? 0 : kLargestCode / most;
    STEPKIT_UNROLL_ON_GPU
    for (int part = 0; part < Team::kParts; ++part) {
      // From 128 to just below 129: truncating a positive number rounds it down.
      const Floats offset = Team::floats((dither(part, dither.kFirstMoment) >> 16) | 0x43000000u);
      first_.set(part, Team::truncated(m_[part] * codes_per_unit + offset) - 128u);
    }
    first_.flush(), second_.flush();
    Team::store_scales(scales_at_, {base << 5 | shift, most < 0x1p-100f ? 0 : most * (1 / kLargestCode)});
  }

 private:
  static constexpr float kLargestCode = 126.9f;  // leaves room for the error of rounding

  // Of a number below 2^24, by its exponent as a float.
  static STEPKIT_TEAM_INLINE uint32_t bit_length(uint32_t number) {
    const auto value = static_cast<float>(static_cast<int32_t>(number));
    uint32_t bits;
    memcpy(&bits, &value, sizeof bits);
    return (bits >> 23) - 126;
  }

  typename Team::template Array<int8_t> first_;
  typename Team::template Array<uint8_t> second_;
  const Address scales_at_;
  const Scales old_;
  Floats m_[Team::kParts];
  Words v_[Team::kParts], highest_{}, minus_lowest_{};
};

// Updates `count` values of a weight of S, from number `first` on, which starts a block.
template <class Team, class S, int kStateBits>
STEPKIT_TEAM_INLINE void update_block(const Tensors& tensors, const Coefficients& c, int64_t first,
                                      int count) {
  using Floats = typename Team::Floats;
  using Moments = std::conditional_t<kStateBits == 8, ByteMoments<Team>, FloatMoments<Team>>;
  const bool is_wide = sizeof(S) == 2 && tensors.wide_gradient;
  const Dither<Team> dither{static_cast<uint32_t>(first), c.step};
  // On a GPU, making an Array loads it, so all of the loads are in flight together.
  Weights<Team, S> weights(tensors, first, count);
  const typename Team::template Array<S> gradient(element<S>(tensors.gradient, first), is_wide ? 0 : count);
  const typename Team::template Array<float> wide(element<float>(tensors.gradient, first),
                                                  is_wide ? count : 0);
  typename Team::template Array<float> average(element<float>(tensors.average, first),
                                               tensors.average ? count : 0);
  Moments moments(tensors, first, count);

  STEPKIT_UNROLL_ON_GPU
  for (int part = 0; part < Team::kParts; ++part) {
    const Floats limit = Floats{} + 0x1p63f;  // keeps the square finite
    Floats g = (is_wide ? wide.get(part) : gradient.get(part)) * c.factor * c.tiny_factor, m, v;
    g = maximum(g < limit ? g : limit, -limit);
    moments.get(part, m, v);
    // A beta close to 1 would lose digits as a float32.
    m = m - c.first_rate * m + c.first_rate * g;
    v = v - c.second_rate * v + c.second_rate * g * g;
    moments.set(part, m, v);
    const Floats change = c.step_size * m / (Team::root(v) * c.root_factor + c.eps);
    const Floats weight = weights.set(part, weights.get(part) * c.keep - change, dither);
    if (tensors.average) {
      const Floats old = average.get(part);
      average.set(part, (c.average_from_weight ? weight : old) + c.average_weight_from_end * (weight - old));
    }
  }
  weights.flush();
  average.flush();
  moments.flush(dither);
}

}  // namespace stepkit::adamw
