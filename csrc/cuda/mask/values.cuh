// Sorts a mask's values by their bits alone, several to a word, with no conversion.
//
// Among negative floats a larger bit pattern is a lower value, up to -inf, and NaNs come last. So
// the least and the greatest pattern of a set tell whether all of it is very low.
#pragma once

#include <bit>
#include <cstdint>

#include "core/mask_summary.h"

namespace sdpa_ext::cuda {

// A value of -2^99 or less, such as finfo.min, is faint. Any higher float32 is higher by 2^75, so
// beside one a faint key's weight is exactly 0. In a row that has no higher value it still counts.
constexpr float kHighestFaintValue = -0x1p99f;

// Joins the Coverage bits until the rows have been looked at.
constexpr int kFaint = 4;

// Bit patterns of a floating-point mask. `faint` equals `minus_infinity` where nothing is faint.
struct MaskFormat {
  uint32_t too_low_to_outweigh;
  uint32_t faint;
  uint32_t minus_infinity;

  SDPA_HOST_DEVICE bool has_faint_values() const { return faint != minus_infinity; }
  SDPA_HOST_DEVICE bool outweighs_faint(uint32_t bits) const { return bits < too_low_to_outweigh; }
};

// No float16 is that low. With `scores_are_bounded`, those from -57344 down count as faint beside
// one above -8192, which holds while a row's scores differ by at most this before the mask.
constexpr float kWidestFloat16Spread = 48000.f;

inline MaskFormat mask_format(DType dtype, bool scores_are_bounded) {
  constexpr auto kFaintBits = std::bit_cast<uint32_t>(kHighestFaintValue);
  switch (dtype) {
    case DType::Float32:
      return {kFaintBits, kFaintBits, 0xFF800000};
    case DType::BFloat16:
      return {kFaintBits >> 16, kFaintBits >> 16, 0xFF80};
    default:
      return {0xF000, scores_are_bounded ? 0xFB00u : 0xFC00u, 0xFC00};
  }
}

// What is known of the values seen so far. `Bits` is the unsigned type as wide as one of them.
template <class Bits>
class ValueRange {
 public:
  SDPA_DEVICE void add(Bits bits) { add_word(bits * kOnes); }

  SDPA_DEVICE void add(uint4 vector) {
    add_word(vector.x);
    add_word(vector.y);
    add_word(vector.z);
    add_word(vector.w);
  }

  // Coverage bits, or kFaint.
  SDPA_DEVICE int kind(const MaskFormat& format) const {
    if constexpr (sizeof(Bits) == 1) {
      return any_ == 0 ? kHidden : least_ == kOnes ? kClear : kMixed;
    } else {
      constexpr uint32_t kSigns = kOnes << (8 * sizeof(Bits) - 1);
      if ((any_ & ~kSigns) == 0) return kClear;
      uint32_t least = least_, greatest = greatest_;
      if constexpr (sizeof(Bits) == 2) {
        least = lesser(least & 0xFFFF, least >> 16);
        greatest = greater(greatest & 0xFFFF, greatest >> 16);
      }
      if (least < format.faint || greatest > format.minus_infinity) return kMixed;
      return least == format.minus_infinity ? kHidden : kHidden | kFaint;
    }
  }

 private:
  // A 1 in each value of a word.
  static constexpr uint32_t kOnes = 0xFFFFFFFFu / static_cast<Bits>(~Bits{0});

  SDPA_DEVICE void add_word(uint32_t word) {
    any_ |= word;
    if constexpr (sizeof(Bits) == 1) {
      least_ &= word;
    } else if constexpr (sizeof(Bits) == 2) {
      least_ = __vminu2(least_, word);
      greatest_ = __vmaxu2(greatest_, word);
    } else {
      least_ = lesser(least_, word);
      greatest_ = greater(greatest_, word);
    }
  }

  uint32_t any_ = 0;
  uint32_t least_ = ~0u;
  uint32_t greatest_ = 0;
};

}  // namespace sdpa_ext::cuda
