// What happens when a call falls to a much slower kernel: a warning, once, or an error.
#pragma once

#include "core/selection.h"
#include "core/setting.h"
#include "deltakern/runtime.h"

namespace dk {

extern Setting strict_mode;

void set_warning_handler(dk_warning_handler function, void* self);

// Warns of the falls in `choice` that are new. In strict mode, throws for any fall.
void report_falls(const Op& op, const Choice& choice);

// Makes every warning about a miss new again.
void forget_misses();

}  // namespace dk
