// Breaks one of NCCL's contracts on purpose, to show that the twin refuses it: `misuses two-communicators`.
// With any other argument it makes the same calls rightly.

#include <cuda.h>
#include <fcntl.h>
#include <unistd.h>

#include <cstdlib>
#include <string>

struct Id {
    char name[128];
};

struct Config {
    size_t size = sizeof(Config);
    unsigned magic = 0xcafebeef, version = 23000;
    int blocking = 0;
};

extern "C" {
int ncclGetUniqueId(Id*);
int ncclCommInitRankConfig(void**, int ranks, Id, int rank, Config*);
int ncclCommGetAsyncError(void*, int*);
int ncclCommAbort(void*);
int ncclAllGather(void*, void*, size_t, int, void*, CUstream);
}

static void* await(void* communicator) {
    constexpr int IN_PROGRESS = 7;
    for (int state = IN_PROGRESS; state == IN_PROGRESS;) ncclCommGetAsyncError(communicator, &state);
    return communicator;
}

static void* start(int ranks) {
    Id id;
    Config config;
    void* communicator;
    ncclGetUniqueId(&id);
    ncclCommInitRankConfig(&communicator, ranks, id, 0, &config);
    return communicator;
}

int main(int, char** arguments) {
    std::string misuse = arguments[1];
    if (misuse != "any-interface") setenv("NCCL_SOCKET_IFNAME", "=lo", 1);
    if (misuse != "registering-capture") setenv("NCCL_GRAPH_REGISTER", "0", 1);
    if (misuse != "connecting-capture") setenv("NCCL_RUNTIME_CONNECT", "0", 1);
    CUcontext context;
    CUstream streams[2];
    CUgraph graph;
    char buffer[16];
    cuDevicePrimaryCtxRetain(&context, 0);
    cuCtxSetCurrent(context);
    for (CUstream& stream : streams) cuStreamCreateWithPriority(&stream, 0, 0);
    auto gather = [&](void* communicator, CUstream stream) {
        ncclAllGather(buffer, buffer, sizeof buffer, 1, communicator, stream);
        await(communicator);
    };

    for (int tries = misuse == "endless-retries" ? 100 : 3; tries > 0; tries--) ncclCommAbort(start(2));
    void *first = await(start(1)), *second = await(start(1));
    for (int calls = misuse == "calls-outside-graphs" ? 100 : 3; calls > 0; calls--) gather(first, streams[0]);
    cuStreamSynchronize(streams[0]);

    cuStreamBeginCapture(streams[0], CU_STREAM_CAPTURE_MODE_RELAXED);
    gather(first, streams[0]);
    cuStreamEndCapture(streams[0], &graph);

    // So that the first of these is still under way at the second.
    creat((std::string(getenv("TWIN_FOLDER")) + "/nccl-hangs").c_str(), 0600);
    gather(first, streams[0]);
    gather(misuse == "two-communicators" ? second : first, streams[1]);
    _exit(0);
}
