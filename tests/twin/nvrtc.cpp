// NVRTC's twin. Its machine code is a shared library for the host, after eight bytes that give its length.
//
// That is the same for every architecture, and slow to make, so it is kept in $TWIN_CACHE.

#include <nvrtc.h>
#include <spawn.h>
#include <sys/wait.h>

#include <algorithm>
#include <cstring>
#include <filesystem>
#include <fstream>
#include <iterator>
#include <vector>

#include "faults.h"

struct _nvrtcProgram {
    std::string source, log, image;
};

static std::string read(const std::string& path) {
    std::ifstream file(path, std::ios::binary);
    return {std::istreambuf_iterator<char>(file), {}};
}

// Each fault named plant-* has three lines. In a source that has the first, the second is replaced by the third.
static std::string with_planted_bugs(std::string source) {
    std::error_code ignored;
    for (const auto& entry : std::filesystem::directory_iterator(in_folder(""), ignored)) {
        if (!entry.path().filename().string().starts_with("plant-")) continue;
        std::ifstream file(entry.path());
        std::string marker, right, wrong;
        getline(getline(getline(file, marker), right), wrong);
        for (std::string* text : {&marker, &right}) {
            for (char& letter : *text) letter = letter == '~' ? '\n' : letter;
        }
        if (source.find(marker) == source.npos) continue;
        if (source.find(right) == source.npos) misuse("a planted bug does not fit the source");
        source.replace(source.find(right), right.size(), wrong);
    }
    return source;
}

static bool compile(const std::string& stem) {
    // It is linked without the sanitizer's library, since the driver's twin has the hooks.
    const char* script = R"(
        c++ -std=c++20 -O1 -march=native -ffp-contract=off -fno-strict-aliasing -fno-math-errno -fno-exceptions -fno-plt \
            -fcf-protection=none -fsanitize=thread $2 -fPIC -include "$1/device.h" -c "$0.cpp" -o "$0.o" 2>"$0.log" &&
        cc -shared "$0.o" -o "$0.so" -Wl,-Bsymbolic "$3" -lm 2>>"$0.log")";
    const char* arguments[] = {"sh", "-c", script, stem.c_str(), TWIN_SOURCE, TWIN_FLAGS, TWIN_DRIVER, nullptr};
    int child, status;
    return !posix_spawnp(&child, "sh", nullptr, nullptr, (char**)arguments, environ) &&
           waitpid(child, &status, 0) == child && !status;
}

nvrtcResult nvrtcVersion(int* major, int* minor) {
    return *major = TWIN_NVRTC / 10, *minor = TWIN_NVRTC % 10, NVRTC_SUCCESS;
}

// CUDA 12.8 brought sm_120.
nvrtcResult nvrtcGetNumSupportedArchs(int* count) { return *count = TWIN_NVRTC < 128 ? 3 : 4, NVRTC_SUCCESS; }

nvrtcResult nvrtcGetSupportedArchs(int* architectures) {
    int all[] = {75, 80, 90, 120}, count;
    nvrtcGetNumSupportedArchs(&count);
    return std::copy_n(all, count, architectures), NVRTC_SUCCESS;
}

const char* nvrtcGetErrorString(nvrtcResult) { return "the host's compiler failed"; }

nvrtcResult nvrtcCreateProgram(nvrtcProgram* program, const char* source, const char*, int, const char* const*,
                               const char* const*) {
    return *program = new _nvrtcProgram{with_planted_bugs(source), "", ""}, NVRTC_SUCCESS;
}

nvrtcResult nvrtcDestroyProgram(nvrtcProgram* program) { return delete *program, NVRTC_SUCCESS; }

nvrtcResult nvrtcCompileProgram(nvrtcProgram program, int, const char* const*) {
    witness("compile");
    std::string kept = TWIN_CACHE "/" + std::to_string(std::hash<std::string>()(program->source));
    if (!std::filesystem::exists(kept)) {
        std::string stem = kept + "-" + std::to_string(gettid());
        std::ofstream(stem + ".cpp") << program->source;
        if (!compile(stem)) return program->log = read(stem + ".log"), NVRTC_ERROR_COMPILATION;
        std::filesystem::rename(stem + ".so", kept);
    }
    std::string library = read(kept);
    size_t bytes = library.size();
    return program->image = std::string((char*)&bytes, sizeof bytes) + library, NVRTC_SUCCESS;
}

nvrtcResult nvrtcGetProgramLogSize(nvrtcProgram program, size_t* bytes) {
    return *bytes = program->log.size() + 1, NVRTC_SUCCESS;
}

nvrtcResult nvrtcGetProgramLog(nvrtcProgram program, char* log) {
    return strcpy(log, program->log.c_str()), NVRTC_SUCCESS;
}

nvrtcResult nvrtcGetCUBINSize(nvrtcProgram program, size_t* bytes) {
    return *bytes = program->image.size(), NVRTC_SUCCESS;
}

nvrtcResult nvrtcGetCUBIN(nvrtcProgram program, char* image) {
    return program->image.copy(image, program->image.size()), NVRTC_SUCCESS;
}
