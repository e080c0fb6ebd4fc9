// Element-wise reductions over the ranks' data, in rank order so that every run and every rank gets the same bits.
#pragma once
#include <cmath>
#include <cstring>

#include "communicator.h"

namespace nullgpu {

enum Reduction { SUM, PRODUCT, MAX, MIN, AVERAGE, FIRST_SCALED_SUM };

struct BFloat16 {
  uint16_t bits;
  explicit BFloat16(float value) {
    uint32_t wide;
    memcpy(&wide, &value, sizeof wide);
    bits = std::isnan(value) ? 0x7fc0 : (wide + 0x7fff + (wide >> 16 & 1)) >> 16;  // to nearest, ties to even
  }
  operator float() const {
    uint32_t wide = uint32_t{bits} << 16;
    float value;
    memcpy(&value, &wide, sizeof value);
    return value;
  }
};

// By hand because compilers before GCC 12 have no _Float16 on x86.
struct Float16 {
  uint16_t bits;
  explicit Float16(float value) {
    float size = std::fabs(value);
    int exponent = size < 0x1p-14f ? -14 : std::ilogb(size);
    if (std::isnan(value)) bits = 0x7e00;
    else if (size >= 65520.f) bits = 0x7c00;
    else bits = ((exponent + 14) << 10) + std::lrint(std::ldexp(size, 10 - exponent));
    bits |= std::signbit(value) << 15;
  }
  operator float() const {
    int exponent = bits >> 10 & 31, fraction = bits & 1023;
    float size = exponent == 31 ? (fraction ? NAN : INFINITY)
                 : exponent     ? std::ldexp(1024.f + fraction, exponent - 25)
                                : std::ldexp(float(fraction), -24);
    return bits >> 15 ? -size : size;
  }
};

template <class Stored, class Wide = Stored>
struct Element {
  static void reduce(char* out, const std::vector<const char*>& inputs, size_t count, int reduction) {
    for (size_t i = 0; i < count; i++) {
      Wide total = reinterpret_cast<const Stored*>(inputs[0])[i];
      for (size_t rank = 1; rank < inputs.size(); rank++) {
        Wide next = reinterpret_cast<const Stored*>(inputs[rank])[i];
        if (reduction == PRODUCT) total *= next;
        else if (reduction == MAX) total = next > total ? next : total;
        else if (reduction == MIN) total = next < total ? next : total;
        else total += next;
      }
      reinterpret_cast<Stored*>(out)[i] = Stored(reduction == AVERAGE ? total / Wide(inputs.size()) : total);
    }
  }

  static void scale(char* data, size_t count, const void* factor) {
    auto values = reinterpret_cast<Stored*>(data);
    for (size_t i = 0; i < count; i++) values[i] = Stored(Wide(values[i]) * Wide(*static_cast<const Stored*>(factor)));
  }
};

template <class Action>
void with_element(int type, Action action) {
  switch (type) {
    case INT8: return action(Element<int8_t>());
    case UINT8: return action(Element<uint8_t>());
    case INT32: return action(Element<int32_t>());
    case UINT32: return action(Element<uint32_t>());
    case INT64: return action(Element<int64_t>());
    case UINT64: return action(Element<uint64_t>());
    case FLOAT16: return action(Element<Float16, float>());
    case FLOAT32: return action(Element<float>());
    case FLOAT64: return action(Element<double>());
    case BFLOAT16: return action(Element<BFloat16, float>());
  }
}

}  // namespace nullgpu
