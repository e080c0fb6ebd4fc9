// NVIDIA's runtime wheel has driver_types.h but not this file, which it includes. A host compiler needs only these.
#pragma once
#define CUDARTAPI
#define CUDART_CB
#define __device__
#define __device_builtin__
#define __host__
#define __annotate__(what)
#define __align__(bytes) __attribute__((aligned(bytes)))
#define __builtin_align__(bytes) __attribute__((aligned(bytes)))
