// The sources of the CUDA and Metal kernels, which the build embeds.
#pragma once

extern const char *const kernel_file_names[], *const kernel_file_texts[];  // names have no folder
extern const char *const kernel_file_digests[];  // each also covers what its file includes
extern const int kernel_file_count;
