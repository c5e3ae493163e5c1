// An EGL library that forwards to the system's, but hides every EGL_EXT_device_* extension, as Arm's Mali driver has none.
#include <dlfcn.h>
#include <string.h>

#define EGL_EXTENSIONS 0x3055

static void *system_egl;

__attribute__((constructor)) static void load(void) { system_egl = dlopen("libEGL.so.1", RTLD_NOW); }

const char *eglQueryString(void *display, int name) {
    const char *(*query)(void *, int) = dlsym(system_egl, "eglQueryString");
    if (display || name != EGL_EXTENSIONS) return query(display, name);
    return "EGL_EXT_client_extensions EGL_EXT_platform_base EGL_KHR_platform_gbm";
}

void *eglGetProcAddress(const char *name) {
    void *(*look_up)(const char *) = dlsym(system_egl, "eglGetProcAddress");
    return strncmp(name, "eglQueryDevice", strlen("eglQueryDevice")) ? look_up(name) : NULL;
}
