/* Checks a C kernel through files, as on a board that has no Python. In this folder:
 *
 *     cc -O2 run_cases.c layer_norm.c -o run_cases -lm
 *     normserve cases layer_normalization -o cases --raw
 *     (cd cases && ../run_cases)
 *     normserve check layer_normalization cases
 *
 * Only the third command runs on the board. cases.json has one case a line, so this needs no JSON parser. */

#include <stdio.h>
#include <stdlib.h>
#include <string.h>

void layer_norm(const float *input, const float *gamma, const float *beta, float *output,
                long rows, long width, float epsilon);

static void require(int holds, const char *what) {
    if (!holds) {
        fprintf(stderr, "run_cases: cannot use %s\n", what);
        exit(1);
    }
}

static FILE *open_tensor(const char *name, const char *tensor, const char *mode) {
    char path[128];
    snprintf(path, sizeof path, "%s/%s.bin", name, tensor);
    FILE *file = fopen(path, mode);
    require(file != NULL, path);
    return file;
}

static float *read_tensor(const char *name, const char *tensor, size_t count) {
    FILE *file = open_tensor(name, tensor, "rb");
    float *values = malloc(count * sizeof *values);
    require(values && fread(values, sizeof *values, count, file) == count, tensor);
    fclose(file);
    return values;
}

int main(void) {
    FILE *cases = fopen("cases.json", "r");
    require(cases != NULL, "cases.json");
    char line[2048], name[64];
    while (fgets(line, sizeof line, cases)) {
        float epsilon;
        long rows, width;
        if (sscanf(line, "{\"name\": \"%63[^\"]\", \"attributes\": {\"epsilon\": %f", name, &epsilon) != 2) continue;
        const char *shapes = strstr(line, "\"shapes\"");
        require(shapes && sscanf(shapes, "\"shapes\": {\"input\": [%ld, %ld]", &rows, &width) == 2, name);

        size_t count = rows * width;
        float *input = read_tensor(name, "input", count), *output = malloc(count * sizeof *output);
        float *gamma = read_tensor(name, "gamma", width), *beta = read_tensor(name, "beta", width);
        require(output != NULL, "memory");
        layer_norm(input, gamma, beta, output, rows, width, epsilon);

        FILE *file = open_tensor(name, "output", "wb");
        require(fwrite(output, sizeof *output, count, file) == count && fclose(file) == 0, name);
        free(input), free(gamma), free(beta), free(output);
    }
    return 0;
}
