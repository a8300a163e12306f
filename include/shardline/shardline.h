#pragma once

#include "shardline/engine.h"
#include "shardline/linear.h"
#include "shardline/sampler.h"
