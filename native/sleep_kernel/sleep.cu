#include "../_shared/portable.cuh"

KERNEL(1) sleep_for(u64 ticks) { wait_ticks(ticks); }
