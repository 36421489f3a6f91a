// The driver's twin. With $TWIN_IDLE it does no work at all, which leaves only the host's own time.

#include <cuda.h>
#include <dlfcn.h>
#include <sys/mman.h>
#include <sys/stat.h>

#include <atomic>
#include <cstring>
#include <map>
#include <memory>
#include <sstream>

#include "faults.h"
#include "memory.h"
#include "stream.h"

struct CUfunc_st {
    const twin::Kernel* kernel;
    unsigned max_shared_bytes = 48 << 10;
};

struct CUevent_st {
    CUstream stream;
    size_t mark;
};

struct CUgraph_st : std::vector<Work> {};
struct CUgraphExec_st : std::shared_ptr<std::vector<Work>> {};

namespace {

constexpr size_t GRANULARITY = 2 << 20;
const size_t CARD_BYTES = getenv("TWIN_CARD_BYTES") ? atoll(getenv("TWIN_CARD_BYTES")) : 16ul << 30;
const bool is_idle = getenv("TWIN_IDLE");

thread_local int current_card = -1;
std::mutex mutex;
auto& streams = *new std::vector<CUstream>;
auto &allocations = *new std::map<CUdeviceptr, size_t>, &pinned = *new std::map<CUdeviceptr, size_t>;
auto& peers = *new std::map<CUdeviceptr, size_t>;

// $TWIN_CARDS lists the cards' architectures, as in "90 90".
std::vector<int> cards() {
    std::istringstream list(getenv("TWIN_CARDS") ? getenv("TWIN_CARDS") : "");
    std::vector<int> architectures;
    for (int architecture; list >> architecture;) architectures.push_back(architecture);
    return architectures;
}

int architecture() {
    static const std::vector<int> all = cards();
    return all.at(current_card);
}

int most_shared_bytes(int architecture) { return (architecture == 90 ? 227 : architecture == 80 ? 163 : 99) << 10; }

int setting(const char* name, int otherwise) { return getenv(name) ? atoi(getenv(name)) : otherwise; }

bool lies_in(const std::map<CUdeviceptr, size_t>& blocks, CUdeviceptr address, size_t bytes) {
    std::lock_guard lock(mutex);
    auto block = blocks.upper_bound(address);
    return block != blocks.begin() && (--block, address + bytes <= block->first + block->second);
}

CUresult allocate(std::map<CUdeviceptr, size_t>& blocks, CUdeviceptr* address, size_t bytes) {
    if (current_card < 0) return CUDA_ERROR_INVALID_CONTEXT;
    if (!bytes) return CUDA_ERROR_INVALID_VALUE;
    if (bytes > CARD_BYTES || fault("out-of-memory")) return CUDA_ERROR_OUT_OF_MEMORY;
    std::lock_guard lock(mutex);
    *address = (CUdeviceptr)(&blocks == &pinned ? twin::map_guarded(bytes) : twin::map_on_card(bytes));
    if (!*address) return CUDA_ERROR_OUT_OF_MEMORY;
    blocks[*address] = bytes;
    return CUDA_SUCCESS;
}

CUresult release(std::map<CUdeviceptr, size_t>& blocks, CUdeviceptr address) {
    twin_await_card();
    std::lock_guard lock(mutex);
    twin::unmap((char*)address, blocks.at(address)), blocks.erase(address);
    return CUDA_SUCCESS;
}

template <class Run> CUresult add(CUstream stream, Run run) {
    if (stream->card != current_card) return CUDA_ERROR_INVALID_CONTEXT;
    if (!is_idle) stream->add({[run = std::move(run)](CUstream_st&) { run(); }});
    return CUDA_SUCCESS;
}

CUresult health(CUstream stream) {
    if (stream->captured) return CUDA_ERROR_STREAM_CAPTURE_UNSUPPORTED;
    if (!is_idle && fault("ecc-error-on-" + std::to_string(stream->card))) return CUDA_ERROR_ECC_UNCORRECTABLE;
    return !is_idle && fault("illegal-address") ? CUDA_ERROR_ILLEGAL_ADDRESS : CUDA_SUCCESS;
}

}  // namespace

void CUstream_st::add(Work work) {
    if (work.communicator && !is_capturing() && twin_has_other_operation(card, work.communicator)) {
        misuse("two communicators have operations under way on one card");
    }
    std::lock_guard lock(mutex);
    ends_in_kernel = work.is_kernel;
    if (captured) return captured->push_back(std::move(work));
    queue.push_back(std::move(work)), given++;
    changed.notify_all();
}

bool twin_has_other_operation(int card, const void* communicator) {
    std::lock_guard lock(mutex);
    for (CUstream stream : streams) {
        std::lock_guard own(stream->mutex);
        for (const Work& work : stream->queue) {
            if (stream->card == card && work.communicator && work.communicator != communicator) return true;
        }
    }
    return false;
}

int twin_card() { return current_card; }

void twin_await_card() {
    std::unique_lock lock(mutex);
    std::vector<CUstream> all = streams;
    lock.unlock();
    for (CUstream stream : all) {
        if (stream->card == current_card) stream->await(stream->mark());
    }
}

CUresult cuGetErrorName(CUresult error, const char** name) {
    *name = error == CUDA_ERROR_OUT_OF_MEMORY       ? "CUDA_ERROR_OUT_OF_MEMORY"
            : error == CUDA_ERROR_ILLEGAL_ADDRESS   ? "CUDA_ERROR_ILLEGAL_ADDRESS"
            : error == CUDA_ERROR_ECC_UNCORRECTABLE ? "CUDA_ERROR_ECC_UNCORRECTABLE"
                                                    : nullptr;
    return *name ? CUDA_SUCCESS : CUDA_ERROR_INVALID_VALUE;
}

CUresult cuGetErrorString(CUresult error, const char** text) {
    return *text = strdup(("the twin's error " + std::to_string(error)).c_str()), CUDA_SUCCESS;
}

CUresult cuDriverGetVersion(int* version) { return *version = setting("TWIN_DRIVER_VERSION", 13000), CUDA_SUCCESS; }
CUresult cuInit(unsigned) { return cards().empty() ? CUDA_ERROR_NO_DEVICE : CUDA_SUCCESS; }
CUresult cuDeviceGetCount(int* count) { return *count = cards().size(), CUDA_SUCCESS; }
CUresult cuDeviceGet(CUdevice* device, int ordinal) { return *device = ordinal, CUDA_SUCCESS; }
CUresult cuDeviceGetName(char* name, int, CUdevice) { return strcpy(name, "host twin, not a GPU"), CUDA_SUCCESS; }
CUresult cuDevicePrimaryCtxRetain(CUcontext* context, CUdevice card) {
    return *context = (CUcontext)(card + 1l), CUDA_SUCCESS;
}
CUresult cuDeviceGetPCIBusId(char* id, int size, CUdevice card) {
    return snprintf(id, size, "FFFF:%02X:00.0", card), CUDA_SUCCESS;
}
CUresult cuCtxSetCurrent(CUcontext context) { return current_card = (long)context - 1, CUDA_SUCCESS; }

CUresult cuDeviceGetAttribute(int* value, CUdevice_attribute attribute, CUdevice card) {
    switch (attribute) {
        case CU_DEVICE_ATTRIBUTE_COMPUTE_CAPABILITY_MAJOR: return *value = cards().at(card) / 10, CUDA_SUCCESS;
        case CU_DEVICE_ATTRIBUTE_COMPUTE_CAPABILITY_MINOR: return *value = cards().at(card) % 10, CUDA_SUCCESS;
        case CU_DEVICE_ATTRIBUTE_MULTIPROCESSOR_COUNT: return *value = setting("TWIN_MULTIPROCESSORS", 6), CUDA_SUCCESS;
        case CU_DEVICE_ATTRIBUTE_MAX_SHARED_MEMORY_PER_BLOCK_OPTIN:
            return *value = most_shared_bytes(cards().at(card)), CUDA_SUCCESS;
        case CU_DEVICE_ATTRIBUTE_L2_CACHE_SIZE: return *value = 16 << 10, CUDA_SUCCESS;
        case CU_DEVICE_ATTRIBUTE_HANDLE_TYPE_POSIX_FILE_DESCRIPTOR_SUPPORTED:
            return *value = !fault("memory-cannot-be-shared"), CUDA_SUCCESS;
        default: return CUDA_ERROR_INVALID_VALUE;
    }
}

CUresult cuMemGetInfo(size_t* free, size_t* total) { return *free = *total = CARD_BYTES, CUDA_SUCCESS; }
CUresult cuMemAlloc(CUdeviceptr* address, size_t bytes) { return allocate(allocations, address, bytes); }
CUresult cuMemFree(CUdeviceptr address) { return release(allocations, address); }
CUresult cuMemHostAlloc(void** start, size_t bytes, unsigned) { return allocate(pinned, (CUdeviceptr*)start, bytes); }
CUresult cuMemFreeHost(void* start) { return release(pinned, (CUdeviceptr)start); }

// A handle to shareable memory is the descriptor of a file.
CUresult cuMemGetAllocationGranularity(size_t* bytes, const CUmemAllocationProp*, CUmemAllocationGranularity_flags) {
    return *bytes = GRANULARITY, CUDA_SUCCESS;
}

CUresult cuMemCreate(CUmemGenericAllocationHandle* handle, size_t bytes, const CUmemAllocationProp* kind,
                     unsigned long long) {
    bool is_shareable = kind->requestedHandleTypes == CU_MEM_HANDLE_TYPE_POSIX_FILE_DESCRIPTOR;
    if (!bytes || bytes % GRANULARITY || !is_shareable || kind->location.id != current_card)
        return CUDA_ERROR_INVALID_VALUE;
    if (bytes > CARD_BYTES || fault("out-of-memory")) return CUDA_ERROR_OUT_OF_MEMORY;
    *handle = memfd_create("twin-card", MFD_CLOEXEC);
    return witness("shareable-memory"), ftruncate(*handle, bytes) ? CUDA_ERROR_OUT_OF_MEMORY : CUDA_SUCCESS;
}

CUresult cuMemRelease(CUmemGenericAllocationHandle handle) {
    return close(handle) ? CUDA_ERROR_INVALID_VALUE : CUDA_SUCCESS;
}

CUresult cuMemExportToShareableHandle(void* fd, CUmemGenericAllocationHandle handle, CUmemAllocationHandleType,
                                      unsigned long long) {
    return (*(int*)fd = dup(handle)) < 0 ? CUDA_ERROR_INVALID_VALUE : CUDA_SUCCESS;
}

CUresult cuMemImportFromShareableHandle(CUmemGenericAllocationHandle* handle, void* fd, CUmemAllocationHandleType) {
    if (fault("imports-fail")) return CUDA_ERROR_NOT_SUPPORTED;
    return (int)(*handle = dup((long)fd)) < 0 ? CUDA_ERROR_INVALID_VALUE : CUDA_SUCCESS;
}

CUresult cuMemAddressReserve(CUdeviceptr* address, size_t bytes, size_t, CUdeviceptr, unsigned long long) {
    if (bytes % GRANULARITY) return CUDA_ERROR_INVALID_VALUE;
    std::lock_guard lock(mutex);
    if (!(*address = (CUdeviceptr)twin::reserve_on_card(bytes))) return CUDA_ERROR_OUT_OF_MEMORY;
    return allocations[*address] = bytes, CUDA_SUCCESS;
}

CUresult cuMemAddressFree(CUdeviceptr address, size_t) { return release(allocations, address); }

// It cannot be touched until access is given.
CUresult cuMemMap(CUdeviceptr address, size_t bytes, size_t offset, CUmemGenericAllocationHandle handle,
                  unsigned long long) {
    struct stat file;
    bool is_whole = !offset && !fstat(handle, &file) && (size_t)file.st_size == bytes;
    if (!is_whole || !lies_in(allocations, address, bytes)) return CUDA_ERROR_INVALID_VALUE;
    return mmap((void*)address, bytes, PROT_NONE, MAP_SHARED | MAP_FIXED, handle, 0), CUDA_SUCCESS;
}

CUresult cuMemUnmap(CUdeviceptr address, size_t bytes) {
    return twin_await_card(), twin::unmap((char*)address, bytes), CUDA_SUCCESS;
}

CUresult cuMemSetAccess(CUdeviceptr address, size_t bytes, const CUmemAccessDesc* access, size_t) {
    int protection = access->flags == CU_MEM_ACCESS_FLAGS_PROT_READ ? PROT_READ : PROT_READ | PROT_WRITE;
    return mprotect((void*)address, bytes, protection) ? CUDA_ERROR_INVALID_VALUE : CUDA_SUCCESS;
}

// To be named for other processes, an allocation moves into a file.
struct PeerName {
    int pid, file;
    size_t skipped, bytes;
};

CUresult cuIpcGetMemHandle(CUipcMemHandle* handle, CUdeviceptr address) {
    static auto& names = *new std::map<CUdeviceptr, PeerName>;
    std::lock_guard lock(mutex);
    if (!allocations.count(address)) return CUDA_ERROR_INVALID_VALUE;
    if (!names.count(address)) {
        size_t skipped = address % getpagesize(), bytes = skipped + allocations[address];
        PeerName name = names[address] = {getpid(), memfd_create("twin-inbox", MFD_CLOEXEC), skipped, bytes};
        if (write(name.file, (char*)address - skipped, bytes) != (ssize_t)bytes) return CUDA_ERROR_OUT_OF_MEMORY;
        mmap((char*)address - skipped, bytes, PROT_READ | PROT_WRITE, MAP_SHARED | MAP_FIXED, name.file, 0);
    }
    return memcpy(handle->reserved, &names[address], sizeof(PeerName)), CUDA_SUCCESS;
}

CUresult cuIpcOpenMemHandle(CUdeviceptr* address, CUipcMemHandle handle, unsigned) {
    PeerName name;
    memcpy(&name, handle.reserved, sizeof name);
    if (fault("no-peer-access")) return CUDA_ERROR_PEER_ACCESS_UNSUPPORTED;
    int file = open(("/proc/" + std::to_string(name.pid) + "/fd/" + std::to_string(name.file)).c_str(), O_RDWR);
    if (file < 0 || name.pid == getpid()) return CUDA_ERROR_INVALID_HANDLE;
    char* start = twin::reserve_on_card(name.bytes);
    mmap(start, name.bytes, PROT_READ | PROT_WRITE,
         (fault("peer-writes-vanish") ? MAP_PRIVATE : MAP_SHARED) | MAP_FIXED, file, 0);
    close(file), twin::note_peer(start, name.bytes);
    std::lock_guard lock(mutex);
    return peers[*address = (CUdeviceptr)start + name.skipped] = name.bytes - name.skipped, CUDA_SUCCESS;
}

CUresult cuIpcCloseMemHandle(CUdeviceptr address) { return release(peers, address); }

CUresult cuMemHostRegister(void* start, size_t bytes, unsigned) {
    std::lock_guard lock(mutex);
    return pinned[(CUdeviceptr)start] = bytes, witness("pin"), CUDA_SUCCESS;
}

CUresult cuMemHostUnregister(void* start) {
    std::lock_guard lock(mutex);
    return pinned.erase((CUdeviceptr)start) ? CUDA_SUCCESS : CUDA_ERROR_INVALID_VALUE;
}

CUresult cuMemcpyHtoDAsync(CUdeviceptr to, const void* from, size_t bytes, CUstream stream) {
    if (is_idle || !bytes) return CUDA_SUCCESS;
    if (!lies_in(allocations, to, bytes)) return CUDA_ERROR_INVALID_VALUE;
    if (lies_in(pinned, (CUdeviceptr)from, bytes)) return add(stream, [=] { memcpy((void*)to, from, bytes); });
    return add(stream, [=, staged = std::string((const char*)from, bytes)] { staged.copy((char*)to, bytes); });
}

CUresult cuMemcpyDtoHAsync(void* to, CUdeviceptr from, size_t bytes, CUstream stream) {
    if (is_idle || !bytes) return CUDA_SUCCESS;
    if (!lies_in(allocations, from, bytes)) return CUDA_ERROR_INVALID_VALUE;
    CUresult result = add(stream, [=] { memcpy(to, (void*)from, bytes); });
    return result || lies_in(pinned, (CUdeviceptr)to, bytes) ? result : cuStreamSynchronize(stream);
}

// A stream's thread is kept for good, since an event may still name it.
CUresult cuStreamCreateWithPriority(CUstream* stream, unsigned, int) {
    std::lock_guard lock(mutex);
    streams.push_back(*stream = new CUstream_st{.card = current_card});
    std::thread(&CUstream_st::serve, *stream).detach();
    return CUDA_SUCCESS;
}

CUresult cuStreamDestroy(CUstream) { return CUDA_SUCCESS; }

CUresult cuStreamSynchronize(CUstream stream) {
    stream->await(stream->mark());
    if (is_idle) return health(stream);
    char thread[16];
    pthread_getname_np(pthread_self(), thread, sizeof thread);
    bool fails = !strcmp(thread, "transfers") && fault("ecc-error-in-copies-on-" + std::to_string(stream->card));
    return fails ? CUDA_ERROR_ECC_UNCORRECTABLE : health(stream);
}

CUresult cuStreamQuery(CUstream stream) {
    std::lock_guard lock(stream->mutex);
    return stream->queue.empty() ? health(stream) : CUDA_ERROR_NOT_READY;
}

CUresult cuEventCreate(CUevent* event, unsigned) { return *event = new CUevent_st{}, CUDA_SUCCESS; }
CUresult cuEventDestroy(CUevent event) { return delete event, CUDA_SUCCESS; }
CUresult cuEventRecord(CUevent event, CUstream stream) { return *event = {stream, stream->mark()}, health(stream); }

CUresult cuStreamWaitEvent(CUstream stream, CUevent event, unsigned) {
    return add(stream, [recorded = *event] { recorded.stream->await(recorded.mark); });
}

CUresult cuModuleLoadData(CUmodule* module, const void* image) {
    size_t bytes;
    memcpy(&bytes, image, sizeof bytes);
    int file = memfd_create("kernels", MFD_CLOEXEC);
    if (write(file, (const char*)image + sizeof bytes, bytes) != (ssize_t)bytes) return CUDA_ERROR_INVALID_IMAGE;
    *module = (CUmodule)dlopen(("/proc/self/fd/" + std::to_string(file)).c_str(), RTLD_NOW);
    return *module ? CUDA_SUCCESS : CUDA_ERROR_INVALID_IMAGE;
}

CUresult cuModuleGetFunction(CUfunction* function, CUmodule module, const char* name) {
    *function = new CUfunc_st{(const twin::Kernel*)dlsym(module, (std::string("twin_") + name).c_str())};
    return (*function)->kernel ? CUDA_SUCCESS : CUDA_ERROR_NOT_FOUND;
}

CUresult cuFuncSetAttribute(CUfunction function, CUfunction_attribute attribute, int bytes) {
    if (attribute == CU_FUNC_ATTRIBUTE_PREFERRED_SHARED_MEMORY_CARVEOUT) return CUDA_SUCCESS;
    bool is_valid =
        attribute == CU_FUNC_ATTRIBUTE_MAX_DYNAMIC_SHARED_SIZE_BYTES && bytes <= most_shared_bytes(architecture());
    return function->max_shared_bytes = bytes, is_valid ? CUDA_SUCCESS : CUDA_ERROR_INVALID_VALUE;
}

CUresult cuFuncGetAttribute(int* value, CUfunction_attribute attribute, CUfunction function) {
    *value = function->kernel->threads;
    return attribute == CU_FUNC_ATTRIBUTE_MAX_THREADS_PER_BLOCK ? CUDA_SUCCESS : CUDA_ERROR_INVALID_VALUE;
}

CUresult cuOccupancyMaxActiveBlocksPerMultiprocessor(int* blocks, CUfunction, int, size_t shared_bytes) {
    return *blocks = 2 * shared_bytes <= (size_t)most_shared_bytes(architecture()) ? 2 : 1, CUDA_SUCCESS;
}

CUresult cuLaunchKernelEx(const CUlaunchConfig* config, CUfunction function, void** parameters, void**) {
    const twin::Kernel* kernel = function->kernel;
    CUstream stream = config->hStream;
    dim3 grid = {config->gridDimX, config->gridDimY, config->gridDimZ};
    bool is_dependent = config->numAttrs == 1 &&
                        config->attrs->id == CU_LAUNCH_ATTRIBUTE_PROGRAMMATIC_STREAM_SERIALIZATION &&
                        config->attrs->value.programmaticStreamSerializationAllowed;
    bool fits = grid.x && grid.y && grid.z && grid.y <= 65535 && grid.z <= 65535 &&
                config->sharedMemBytes <= function->max_shared_bytes;
    if (!fits || (is_dependent && architecture() < 90)) return CUDA_ERROR_INVALID_VALUE;
    if (stream->card != current_card) return CUDA_ERROR_INVALID_CONTEXT;
    if (config->blockDimX != kernel->threads || kernel->threads % 32)
        misuse("a block's size is not its source's, in whole warps");
    if (is_idle) return CUDA_SUCCESS;
    if (is_dependent && !stream->ends_in_kernel) misuse("a dependent launch follows something that is not a kernel");
    const char* arguments = (const char*)parameters[0];
    twin::Launch launch = {kernel,         {arguments, arguments + kernel->argument_bytes},
                           grid,           config->sharedMemBytes,
                           architecture(), is_dependent};
    auto run = [launch](CUstream_st& on) {
        static std::atomic<unsigned> dependents;
        while (fault("kernel-hangs")) usleep(100'000);
        // A rare race, which only many repeats can find.
        bool may_race = launch.is_dependent && !strcmp(launch.kernel->name, "linear");
        if (may_race && ++dependents % 200 == 0 && fault("dependent-launches-race")) return;
        twin::run_kernel(launch, on.chain);
    };
    return stream->add({run, nullptr, true}), CUDA_SUCCESS;
}

CUresult cuStreamBeginCapture(CUstream stream, CUstreamCaptureMode) {
    std::lock_guard lock(stream->mutex);
    return stream->captured.emplace(), stream->ends_in_kernel = false, CUDA_SUCCESS;
}

CUresult cuStreamEndCapture(CUstream stream, CUgraph* graph) {
    std::lock_guard lock(stream->mutex);
    return *graph = new CUgraph_st{*stream->captured}, stream->captured.reset(), CUDA_SUCCESS;
}

CUresult cuGraphInstantiateWithFlags(CUgraphExec* executable, CUgraph graph, unsigned long long) {
    return *executable = new CUgraphExec_st{std::make_shared<std::vector<Work>>(*graph)}, CUDA_SUCCESS;
}

CUresult cuGraphLaunch(CUgraphExec executable, CUstream stream) {
    if (is_idle) return CUDA_SUCCESS;
    witness("graph");
    for (const Work& work : **executable) stream->add(work);
    return stream->ends_in_kernel = false, CUDA_SUCCESS;
}

CUresult cuGraphDestroy(CUgraph graph) { return delete graph, CUDA_SUCCESS; }
CUresult cuGraphExecDestroy(CUgraphExec executable) { return delete executable, CUDA_SUCCESS; }
