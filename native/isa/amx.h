// AVX-512, and the int8 tiles of AMX: Sapphire Rapids and later Xeons.
#pragma once

#include "avx512.h"

#define FLEETWING_OVERRIDES "isa/amx_formats.h"
