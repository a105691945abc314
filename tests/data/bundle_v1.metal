#include <metal_stdlib>
using namespace metal;

#ifndef TILERY_PRELUDE
#define TILERY_PRELUDE
// Fast-math may assume that isnan is false, and cannot assume this.
inline bool tilery_isnan(float x) { return (as_type<uint>(x) & 0x7fffffffu) > 0x7f800000u; }

// Unlike Metal's own, these keep a NaN in b, as the filters' definitions expect.
inline float tilery_min(float a, float b) { return a < b ? a : b; }
inline float tilery_max(float a, float b) { return a > b ? a : b; }

inline float tilery_sigmoid(float x) {
  return tilery_isnan(x) ? x : 1.0f / (1.0f + precise::exp(-max(x, -87.0f)));
}

// Near zero its series, and beyond that formula 7.1.26 of Abramowitz and Stegun.
inline float tilery_erf(float x) {
  float a = min(fabs(x), 9.0f), s = a * a, t = 1.0f / (1.0f + 0.3275911f * a);
  float series = 1.0f - s * (1.0f / 3 - s * (0.1f - s * (1.0f / 42 - s * (1.0f / 216 - s / 1320))));
  float tail = 0.2548296f + t * (-0.28449674f + t * (1.4214137f + t * (-1.4531520f + t * 1.0614054f)));
  float y = a < 0.5f ? 1.1283792f * a * series : 1.0f - t * tail * precise::exp(-s);
  return tilery_isnan(x) ? x : x < 0.0f ? -y : y;
}

// Metal's own has no answer for a negative base under fast-math.
inline float tilery_pow(float x, float y, int infinity) {
  if (y == 0.0f || x == 1.0f) return 1.0f;
  if (x == 0.0f) return y > 0.0f ? 0.0f : as_type<float>(infinity);
  float size = pow(fabs(x), y);
  if (x > 0.0f) return size;
  return y != rint(y) ? as_type<float>(infinity | 0x400000) : fmod(y, 2.0f) != 0.0f ? -size : size;
}
#endif

struct mae851e4e009367155c5a06bd_0_args_t {
  int input0_offset[2];
  int input1_offset[2];
  int input2_offset[2];
  int output_offset[2];
};

kernel void mae851e4e009367155c5a06bd_0(  device float* input0_buffer [[ buffer(0) ]],
  device float* input1_buffer [[ buffer(1) ]],
  device float* input2_buffer [[ buffer(2) ]],
  device float* output_buffer [[ buffer(3) ]],
  constant mae851e4e009367155c5a06bd_0_args_t& arg [[ buffer(4) ]],
  uint blockIdx [[threadgroup_position_in_grid]],
  uint threadIdx [[thread_position_in_threadgroup]]
) {
  device float* input0 = ((device float*)((device float*)(((device char*)input0_buffer) + arg.input0_offset[0])));
  device float* input1 = ((device float*)((device float*)(((device char*)input1_buffer) + arg.input1_offset[0])));
  device float* input2 = ((device float*)((device float*)(((device char*)input2_buffer) + arg.input2_offset[0])));
  device float* output = ((device float*)((device float*)(((device char*)output_buffer) + arg.output_offset[0])));
  int position = ((((int)blockIdx) * 256) + ((int)threadIdx));
  if (position < 72) {
    float4 quad = *(device float4*)(input0 + (position * 4));
    float v = (quad)[0];
    float v_1 = tilery_max(0.000000e+00f, v);
    float v_2 = input1[0];
    float v_3 = (v_1 * v_2);
    float v_4 = input2[0];
    float v_5 = (v_3 + v_4);
    float v_6 = (quad)[1];
    float v_7 = tilery_max(0.000000e+00f, v_6);
    float v_8 = input1[0];
    float v_9 = (v_7 * v_8);
    float v_10 = input2[0];
    float v_11 = (v_9 + v_10);
    float v_12 = (quad)[2];
    float v_13 = tilery_max(0.000000e+00f, v_12);
    float v_14 = input1[0];
    float v_15 = (v_13 * v_14);
    float v_16 = input2[0];
    float v_17 = (v_15 + v_16);
    float v_18 = (quad)[3];
    float v_19 = tilery_max(0.000000e+00f, v_18);
    float v_20 = input1[0];
    float v_21 = (v_19 * v_20);
    float v_22 = input2[0];
    float v_23 = (v_21 + v_22);
    *(device float4*)(output + (position * 4)) = float4(v_5, v_11, v_17, v_23);
  }
}
