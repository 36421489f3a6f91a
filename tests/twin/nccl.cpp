// NCCL's twin, over abstract Unix sockets. It keeps the habits that a supervisor has to survive: an operation whose
// peer has died hangs until it is aborted, a send waits for its receive, and an abort waits for graphs and the card.
// It refuses what NCCL's guide forbids, or what would leak or stall there.

#include <poll.h>
#include <sys/socket.h>
#include <sys/un.h>

#include <atomic>
#include <cstring>
#include <memory>
#include <random>
#include <utility>

#include "faults.h"
#include "stream.h"

enum Result { SUCCESS = 0, SYSTEM_ERROR = 2, INVALID_ARGUMENT = 4, INVALID_USAGE = 5, IN_PROGRESS = 7 };

struct Id {
    char name[128];
};

// The fields that every version begins with.
struct Config {
    size_t size;
    unsigned magic, version;
    int blocking;
};

struct Transfer {
    int peer;
    bool sends;
    char* bytes;
    size_t left;
};

// An all-gather outside a graph starts a thread, and a connection that fails leaks one, with a socket.
constexpr int MOST_UNCAPTURED_GATHERS = 16, MOST_FAILED_CONNECTIONS = 8;

static std::atomic<const char*> last_error = "";
static std::atomic<int> failed_connections;

struct Communicator;

// The calls since ncclGroupStart.
struct Group {
    Communicator* communicator = nullptr;
    CUstream_st* stream = nullptr;
    std::vector<Transfer> transfers;

    Result add(Communicator* of, CUstream_st* on, Transfer transfer) {
        return communicator = of, stream = on, transfers.push_back(transfer), SUCCESS;
    }
};
static thread_local std::optional<Group> group;

static bool is_off(const char* variable) { return getenv(variable) && !strcmp(getenv(variable), "0"); }

static int version() { return getenv("TWIN_NCCL_VERSION") ? atoi(getenv("TWIN_NCCL_VERSION")) : 23000; }

struct Communicator {
    int rank, ranks, card = twin_card();
    std::vector<int> sockets = std::vector<int>(ranks, -1);
    std::atomic<Result> state = IN_PROGRESS;
    std::atomic<bool> aborted = false;
    // Each operation that is queued or captured holds a copy.
    std::shared_ptr<int> uses = std::make_shared<int>();
    std::thread helper;
    bool has_connected = false, has_connected_pairs = false;
    int uncaptured_gathers = 0;

    void exchange(std::vector<Transfer> transfers) {
        while (std::erase_if(transfers, [](Transfer& it) { return !it.left; }), !transfers.empty() && !aborted) {
            std::vector<pollfd> waits;
            for (Transfer& it : transfers) waits.push_back({sockets[it.peer], short(it.sends ? POLLOUT : POLLIN), 0});
            poll(waits.data(), waits.size(), 5);
            for (Transfer& it : transfers) {
                int socket = sockets[it.peer], flags = MSG_DONTWAIT | MSG_NOSIGNAL;
                ssize_t moved =
                    it.sends ? send(socket, it.bytes, it.left, flags) : recv(socket, it.bytes, it.left, flags);
                if (moved > 0) it.bytes += moved, it.left -= moved;
                if (moved == 0 || (moved < 0 && errno != EAGAIN)) hang();
            }
        }
    }

    void hang() {
        while (!aborted) usleep(2000);
    }

    // Each rank dials the ones before it.
    Result connect_all(const Id& id) {
        auto address_of = [&](int rank) {
            sockaddr_un address = {AF_UNIX, {}};
            snprintf(address.sun_path + 1, sizeof address.sun_path - 1, "%.80s-%d", id.name, rank);
            return address;
        };
        int listener = socket(AF_UNIX, SOCK_STREAM | SOCK_NONBLOCK, 0);
        sockaddr_un own = address_of(rank);
        if (bind(listener, (sockaddr*)&own, sizeof own) || listen(listener, ranks)) return SYSTEM_ERROR;
        for (int met = 0; met < ranks - 1 && !aborted; usleep(1000)) {
            sockaddr_un theirs = address_of(met);
            int peer = met, link = met < rank ? socket(AF_UNIX, SOCK_STREAM, 0) : accept(listener, 0, 0);
            bool linked = met < rank ? !connect(link, (sockaddr*)&theirs, sizeof theirs) &&
                                           send(link, &rank, sizeof rank, MSG_NOSIGNAL) > 0
                                     : recv(link, &peer, sizeof peer, MSG_WAITALL) > 0;
            if (linked) sockets[peer] = link, met++;
            if (!linked) close(link);
        }
        close(listener);
        return check_cards();
    }

    Result check_cards() {
        std::vector<Id> seats(ranks);
        snprintf(seats[rank].name, sizeof(Id), "%d %d %.100s", version(), card,
                 getenv("NCCL_HOSTID") ? getenv("NCCL_HOSTID") : "");
        all_gather((char*)seats.data(), sizeof(Id));
        for (int peer = 0; peer < ranks && !aborted; peer++) {
            if (peer != rank && !strcmp(seats[peer].name, seats[rank].name)) {
                return last_error = "two ranks are on one card", INVALID_USAGE;
            }
            if (atoi(seats[peer].name) != version()) return last_error = "the ranks' versions differ", INVALID_USAGE;
        }
        return fault("nccl-refuses") ? (last_error = "the twin was told to refuse", SYSTEM_ERROR) : SUCCESS;
    }

    void all_gather(char* buffer, size_t bytes) {
        std::vector<Transfer> transfers;
        for (int peer = 0; peer < ranks; peer++) {
            if (peer == rank) continue;
            transfers.push_back({peer, true, buffer + rank * bytes, bytes});
            transfers.push_back({peer, false, buffer + peer * bytes, bytes});
        }
        exchange(transfers);
    }

    // As in NCCL, the work reaches its stream from another thread, some time after the call has returned.
    Result launch(CUstream_st* stream, int type, std::function<void()> work) {
        constexpr int UINT8 = 1;
        if (state != SUCCESS) misuse("a communicator was used before its last call was over");
        if (type != UINT8 || stream->card != card) return INVALID_ARGUMENT;
        if (twin_has_other_operation(card, this)) misuse("two communicators have operations under way on one card");
        if (stream->is_capturing() && !(is_off("NCCL_GRAPH_REGISTER") && is_off("NCCL_RUNTIME_CONNECT"))) {
            misuse("a capture would wait for the communicator's peers");
        }
        helper.join(), state = IN_PROGRESS;
        helper = std::thread([=, this] {
            stream->add({[=, this, use = uses](CUstream_st&) { fault("nccl-hangs") ? hang() : work(); }, this});
            state = SUCCESS;
        });
        return IN_PROGRESS;
    }
};

extern "C" {

Result ncclGetVersion(int* out) { return *out = version(), SUCCESS; }
const char* ncclGetErrorString(Result) { return "the twin's error"; }
const char* ncclGetLastError(Communicator*) { return last_error; }
Result ncclCommGetAsyncError(Communicator* self, Result* state) { return *state = self->state, SUCCESS; }

Result ncclGetUniqueId(Id* id) {
    return snprintf(id->name, sizeof id->name, "twin-nccl-%d-%u", getpid(), std::random_device()()), SUCCESS;
}

Result ncclCommInitRankConfig(Communicator** made, int ranks, Id id, int rank, Config* config) {
    if (config->magic != 0xcafebeef || config->blocking || twin_card() < 0) return INVALID_ARGUMENT;
    if (!getenv("NCCL_SOCKET_IFNAME")) misuse("NCCL is left to pick a network interface");
    if (failed_connections > MOST_FAILED_CONNECTIONS) misuse("failed connections are tried again without limit");
    // As with NCCL_DEBUG, it talks on standard output.
    printf("twin: NCCL rank %d of %d\n", rank, ranks), fflush(stdout);
    Communicator* self = *made = new Communicator{rank, ranks};
    self->helper = std::thread([=] {
        Result result = self->connect_all(id);
        self->has_connected = result == SUCCESS && !self->aborted;
        self->state = result;
    });
    return IN_PROGRESS;
}

Result ncclCommAbort(Communicator* self) {
    self->aborted = true;
    self->helper.join();
    failed_connections += !self->has_connected;
    if (twin_has_other_operation(self->card, self))
        misuse("a communicator is aborted while another has an operation under way");
    twin_await_card();
    if (self->uses.use_count() > 1) misuse("an abort would wait for ever for a graph to be destroyed");
    for (int socket : self->sockets) close(socket);
    return delete self, SUCCESS;
}

Result ncclAllGather(const char* own, char* buffer, size_t bytes, int type, Communicator* self, CUstream_st* stream) {
    if (!stream->is_capturing() && ++self->uncaptured_gathers > MOST_UNCAPTURED_GATHERS && !fault("graphs-are-off")) {
        misuse("all-gathers outside graphs start a thread each");
    }
    return self->launch(stream, type, [=] {
        if (fault("trace")) trace("all_gather 0 0 " + std::to_string(bytes) + " 0 0");
        memmove(buffer + self->rank * bytes, own, bytes);
        self->all_gather(buffer, bytes);
    });
}

Result ncclGroupStart() { return group.emplace(), SUCCESS; }

Result ncclGroupEnd() {
    Group calls = *std::exchange(group, std::nullopt);
    Communicator* self = calls.communicator;
    if (calls.stream->is_capturing() && !self->has_connected_pairs) misuse("a capture would wait for sends to connect");
    self->has_connected_pairs = true;
    return self->launch(calls.stream, 1, [self, all = calls.transfers] {
        size_t bytes = all[0].left;
        if (fault("trace")) trace("all_to_all 0 0 " + std::to_string(bytes) + " 0 0");
        std::vector<size_t> sizes(self->ranks, bytes);
        self->all_gather((char*)sizes.data(), sizeof bytes);
        if (sizes != std::vector(self->ranks, bytes) && !self->aborted) misuse("a send met a receive of another size");
        std::vector<Transfer> own, others;
        for (Transfer it : all) (it.peer == self->rank ? own : others).push_back(it);
        memcpy(own[own[0].sends].bytes, own[!own[0].sends].bytes, bytes);
        self->exchange(others);
    });
}

Result ncclSend(char* from, size_t bytes, int type, int peer, Communicator* self, CUstream_st* stream) {
    if (group) return group->add(self, stream, {peer, true, from, bytes});
    return self->launch(stream, type, [=] {
        size_t expected = bytes;
        self->exchange({{peer, false, (char*)&expected, sizeof expected}});
        if (expected != bytes && !self->aborted) misuse("a send met a receive of another size");
        self->exchange({{peer, true, from, bytes}});
    });
}

Result ncclRecv(char* to, size_t bytes, int type, int peer, Communicator* self, CUstream_st* stream) {
    if (group) return group->add(self, stream, {peer, false, to, bytes});
    return self->launch(stream, type, [=] {
        self->exchange({{peer, true, (char*)&bytes, sizeof bytes}, {peer, false, to, bytes}});
        to[bytes / 2] ^= fault("nccl-corrupts");
        if (bytes > 16 && bytes < 16 << 20) witness("chunk");
    });
}
}
