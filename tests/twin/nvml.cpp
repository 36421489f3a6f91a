// NVML's twin: cards with fixed readings. Only the first has ECC, and the second can be made to fall off the bus.

#include <cstdint>
#include <cstdio>

#include "faults.h"

enum Result { SUCCESS = 0, NOT_SUPPORTED = 3, GPU_IS_LOST = 15 };

struct Memory {
    unsigned version;
    uint64_t total, reserved, free, used;
};

using Card = uintptr_t;

extern "C" {

Result nvmlInit_v2() { return SUCCESS; }
Result nvmlShutdown() { return SUCCESS; }
Result nvmlDeviceGetHandleByPciBusId_v2(const char* bus_id, Card* card) {
    unsigned index;
    if (sscanf(bus_id, "FFFF:%x:00.0", &index) != 1) return NOT_SUPPORTED;
    return *card = index + 1, index == 1 && fault("card-is-lost") ? GPU_IS_LOST : SUCCESS;
}
Result nvmlDeviceGetUUID(Card card, char* text, unsigned size) {
    return snprintf(text, size, "GPU-%d", int(card)), SUCCESS;
}
Result nvmlDeviceGetName(Card, char* text, unsigned size) {
    return snprintf(text, size, "host twin, not a GPU"), SUCCESS;
}
Result nvmlDeviceGetMemoryInfo_v2(Card card, Memory* memory) {
    return memory->total = 16ull << 30, memory->used = card << 30, SUCCESS;
}
Result nvmlDeviceGetUtilizationRates(Card, unsigned* rates) { return rates[0] = 75, rates[1] = 20, SUCCESS; }
Result nvmlDeviceGetPowerUsage(Card, unsigned* milliwatts) { return *milliwatts = 312500, SUCCESS; }
Result nvmlDeviceGetTemperature(Card, int, unsigned* celsius) { return *celsius = 61, SUCCESS; }
Result nvmlDeviceGetPcieReplayCounter(Card, unsigned* count) { return *count = 4, SUCCESS; }
Result nvmlDeviceGetTotalEccErrors(Card card, int uncorrected, int, uint64_t* count) {
    return *count = uncorrected ? 0 : 7, card == 1 ? SUCCESS : NOT_SUPPORTED;
}
}
