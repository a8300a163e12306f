#pragma once

/// Engines that CPU ranks make from now on get a SIMULATED link of these speeds, for collectives and for
/// fetching and offload. Zeros restore the real one. It is a C function, so that Python can call it too.
extern "C" void simulate_link(double seconds_per_byte, double fetch_seconds_per_byte);
