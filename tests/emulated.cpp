// The Arm side of emulated.py. Each line names a function and seven arguments.
#include <dlfcn.h>
#include <fcntl.h>
#include <sys/mman.h>

#include <iostream>
#include <string>

int main(int, char** words) {
    void* library = dlopen(words[1], RTLD_NOW);
    void* base = reinterpret_cast<void*>(1L << 36);
    const int file = open(words[2], O_RDWR), access = PROT_READ | PROT_WRITE;
    if (!library || mmap(base, 1L << 28, access, MAP_SHARED | MAP_FIXED, file, 0) != base) return 1;
    using Function = long (*)(long, long, long, long, long, long, long);
    std::string name;
    long a[7];
    while (std::cin >> name >> a[0] >> a[1] >> a[2] >> a[3] >> a[4] >> a[5] >> a[6]) {
        const auto function = reinterpret_cast<Function>(dlsym(library, name.c_str()));
        const long answer = function(a[0], a[1], a[2], a[3], a[4], a[5], a[6]);
        if (name == "instructions")
            std::cout << reinterpret_cast<const char*>(answer) << std::endl;
        else
            std::cout << answer << std::endl;
    }
}
