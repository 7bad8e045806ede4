// The whole C++ API.
#pragma once

#include "kvcanary/canary.h"
#include "kvcanary/compress.h"
#include "kvcanary/core.h"
#include "kvcanary/guard.h"
#include "kvcanary/logits.h"
#include "kvcanary/plan.h"
#include "kvcanary/seal.h"
#include "kvcanary/state_guard.h"
