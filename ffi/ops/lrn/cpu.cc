#include "ops/lrn/kernel.h"
