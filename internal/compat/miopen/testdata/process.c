/* How the library behaves in its host process. The arguments are its path and a scenario. */
#include <dlfcn.h>
#include <miopen/miopen.h>
#include <stdio.h>
#include <string.h>
#include <sys/wait.h>
#include <unistd.h>

static __typeof__(miopenCreate) *create;
static __typeof__(miopenGetErrorString) *error_string;

static void try_it(const char *who) {
    miopenHandle_t handle;
    int status = create(&handle);
    printf("%s %d %s\n", who, status, error_string(status) ? "named" : "null");
    fflush(stdout);
}

static void in_child(void) {
    pid_t child = fork();
    if (child == 0) {
        try_it("child");
        _exit(0);
    }
    waitpid(child, NULL, 0);
}

int main(int argc, char **argv) {
    void *library = argc == 3 ? dlopen(argv[1], RTLD_NOW) : NULL;
    if (!library || chdir("/")) return 1;
    create = dlsym(library, "miopenCreate");
    error_string = dlsym(library, "miopenGetErrorString");
    if (!strcmp(argv[2], "fork-first")) in_child();
    try_it("parent");
    if (!strcmp(argv[2], "fork-later")) in_child();
    dlclose(library);
    try_it("parent");
    return 0;
}
