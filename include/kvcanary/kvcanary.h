// The whole C++ API.
#pragma once

#include "kvcanary/core.h"
#include "kvcanary/logits.h"
