// NVRTC declares size_t by itself, but lacks these functions of GCC and Clang.
#pragma once

#define __builtin_memcpy memcpy
#define __builtin_huge_val() __builtin_bit_cast(double, 0x7ff0000000000000)
#define __builtin_nan(tag) __builtin_bit_cast(double, 0x7ff8000000000000)
