/* Gives each source in a file, where form feeds end them, to the real hipRTC that the first argument names. */
#include <dlfcn.h>
#include <stdio.h>
#include <stdlib.h>

int main(int argc, char **argv) {
    void *library = dlopen(argv[1], RTLD_NOW);
    FILE *file = fopen(argv[2], "r");
    if (!library || !file) return puts(library ? "no sources" : dlerror()), 1;
    int (*create)(void **, const char *, const char *, int, void *, void *) = dlsym(library, "hiprtcCreateProgram");
    int (*compile)(void *, int, const char **) = dlsym(library, "hiprtcCompileProgram");
    int (*log_size)(void *, size_t *) = dlsym(library, "hiprtcGetProgramLogSize"), (*log)(void *, char *) = dlsym(library, "hiprtcGetProgramLog");
    char *source = NULL;
    size_t room = 0, bytes = 0;
    int count = 0;
    for (ssize_t length; (length = getdelim(&source, &room, '\f', file)) > 0; count++) {
        /* An Instinct card and a Radeon, in turn. */
        const char *options[] = {"-O3", "-std=c++17", count % 2 ? "--offload-arch=gfx1100" : "--offload-arch=gfx90a"};
        void *program;
        source[length - 1] = 0;
        if (create(&program, source, "tenslet.hip", 0, NULL, NULL) || compile(program, 3, options)) {
            log_size(program, &bytes);
            char *text = calloc(1, bytes + 1);
            log(program, text);
            return printf("%s\n%s\n", source, text), 1;
        }
    }
    return printf("%d kernels compile\n", count), !count;
}
