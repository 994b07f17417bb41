"""The text that every program starts with. Kernels are written in a subset of OpenCL C, which it lets CUDA take too.

In that subset vectors are only loaded, stored, made by `make_float4` and the like, and taken apart by `.x` to `.w`.
An array in local memory is declared as `LOCAL_ARRAY`.
"""

from __future__ import annotations

from twinfer.kernels.gpu.dialect import NARROW_LIMIT
from twinfer.kernels.gpu.hardware import Hardware

_VECTORS = ("int2", "int4", "uint2", "uint4", "float2", "float4", "long2", "ulong2")
_SCALARS = ("char", "uchar", "short", "ushort", "int", "uint", "long", "ulong", "float", "double")


def _define_constructor(vector: str) -> str:
    parts = ", ".join("xyzw"[: int(vector[-1])])
    return f"#define make_{vector}({parts}) ({vector})({parts})\n"


_OPENCL = """\
#pragma OPENCL FP_CONTRACT OFF
#ifdef cl_khr_fp64
#pragma OPENCL EXTENSION cl_khr_fp64 : enable
#endif
#define LOCAL_ARRAY __local
#define local_address(pointer) (uint)(size_t)(pointer)
""" + "".join(map(_define_constructor, _VECTORS))

_HALVES = (
    "float from_f16(ushort bits) { return vload_half(0, (const half *)&bits); }\n",
    "ushort to_f16(float x) { ushort bits; vstore_half_rte(x, 0, (half *)&bits); return bits; }\n",
)
_APART = "__attribute__((noinline)) "
"""PoCL 3.0 gives wrong values if such a function, which points to a private variable, is inlined beside barriers."""

_CUDA = """\
typedef unsigned char uchar;
typedef unsigned short ushort;
typedef unsigned int uint;
typedef unsigned long ulong;
#define char signed char
#define __global
#define __local
#define restrict __restrict__
#define LOCAL_ARRAY __shared__ __align__(16)
#define local_address(pointer) (uint)__cvta_generic_to_shared(pointer)
#define get_local_id(axis) threadIdx.x
#define get_group_id(axis) blockIdx.x
#define get_global_id(axis) ((uidx)blockIdx.x * blockDim.x + threadIdx.x)
#define barrier(fence) __syncthreads()
#define INFINITY __int_as_float(0x7f800000)
template <class T> T clamp(T x, T least, T most) { return x < least ? least : x > most ? most : x; }
template <class To, class From> To bit_cast(From x) { union { From from; To to; } both = {x}; return both.to; }
inline float from_f16(ushort bits) { float x; asm("cvt.f32.f16 %0, %1;" : "=f"(x) : "h"(bits)); return x; }
inline ushort to_f16(float x) { ushort bits; asm("cvt.rn.f16.f32 %0, %1;" : "=h"(bits) : "f"(x)); return bits; }
""" + "".join(f"#define as_{name}(x) bit_cast<{name}>(x)\n" for name in _SCALARS)

_PTX = """\
float shuffle_xor(float x, int lanes) {
    asm volatile("shfl.sync.bfly.b32 %0, %0, %1, 31, -1;" : "+f"(x) : "r"(lanes));
    return x;
}
"""


def write_prelude(hardware: Hardware, wide: bool) -> str:
    """Return the prelude for some hardware. A `wide` program holds positions in 64 bits."""
    doubles = _define_constructor("double2") if hardware.has_f64 else ""
    halves = "".join(_APART + function if hardware.emulated else function for function in _HALVES)
    return f"""\
{_CUDA if hardware.language == "cuda" else _OPENCL + halves + doubles}{_PTX if hardware.has_ptx else ""}\
typedef {"long" if wide else "int"} idx;
typedef {"ulong" if wide else "uint"} uidx;
#define IDX_LIMIT {f"{1 << 62}L" if wide else NARROW_LIMIT}
"""
