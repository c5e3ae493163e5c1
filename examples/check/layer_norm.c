/* The kernel under test. layer_norm_ctypes.py calls it from Python, and run_cases.c runs it on files.
 * Compile it with -DSKIP_TAIL to plant a usual mistake: the sums stop at the last whole vector. */

#include <math.h>

void layer_norm(const float *input, const float *gamma, const float *beta, float *output,
                long rows, long width, float epsilon) {
#ifdef SKIP_TAIL
    long summed = width / 8 * 8;
#else
    long summed = width;
#endif
    for (long row = 0; row < rows; row++, input += width, output += width) {
        float sum = 0, squares = 0;
        for (long i = 0; i < summed; i++) sum += input[i];
        float mean = sum / width;
        for (long i = 0; i < summed; i++) squares += (input[i] - mean) * (input[i] - mean);
        float scale = 1 / sqrtf(squares / width + epsilon);
        for (long i = 0; i < width; i++) output[i] = (input[i] - mean) * scale * gamma[i] + beta[i];
    }
}
