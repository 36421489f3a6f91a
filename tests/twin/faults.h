// How a test steers the twin and sees what it did: through files in the folder $TWIN_FOLDER.
#pragma once

#include <fcntl.h>
#include <unistd.h>

#include <cstdio>
#include <cstdlib>
#include <string>

inline std::string in_folder(const std::string& name) {
    const char* folder = getenv("TWIN_FOLDER");
    return std::string(folder ? folder : "/nonexistent") + "/" + name;
}

// A fault is on for every process, or for the one whose id follows its name.
inline bool fault(const std::string& name) {
    return !access(in_folder(name).c_str(), F_OK) ||
           !access(in_folder(name + "-" + std::to_string(getpid())).c_str(), F_OK);
}

inline void witness(const std::string& event) { close(creat(in_folder("saw-" + event).c_str(), 0600)); }

inline void trace(const std::string& line) {
    FILE* file = fopen(in_folder("trace-" + std::to_string(getpid()) + ".txt").c_str(), "a");
    fprintf(file, "%s\n", line.c_str());
    fclose(file);
}

// For what the real thing would answer with a hang or with garbage.
[[noreturn]] inline void misuse(const std::string& what) {
    fprintf(stderr, "twin: %s\n", what.c_str());
    witness("misuse");
    abort();
}
