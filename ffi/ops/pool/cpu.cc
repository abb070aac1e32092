#include "ops/pool/kernel.h"
