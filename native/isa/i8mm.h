// NEON, and the int8 matrix multiply of Armv8.6: Graviton 3, Apple's M2, Jetson Thor, and later.
#pragma once

#include "neon.h"

#define FLEETWING_OVERRIDES "isa/i8mm_formats.h"
