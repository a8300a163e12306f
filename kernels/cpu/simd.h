#pragma once

// The resolvers of cloned functions run before ThreadSanitizer has started, and crash under it.
#if defined(__x86_64__) && !defined(__clang__) && __GNUC__ >= 12 && !defined(__SANITIZE_THREAD__)
#define SHARDLINE_SIMD __attribute__((target_clones("arch=x86-64-v4", "arch=x86-64-v3", "default")))
#else
#define SHARDLINE_SIMD
#endif
