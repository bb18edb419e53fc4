// The executor's image kernels work channels-last. A cut in the middle of a step would turn every activation
// that the backward pass needs to PyTorch's order, and the next part would turn it back.
#ifndef LZ_RUNTIME_IMAGES_H_
#define LZ_RUNTIME_IMAGES_H_

#include "tensor/storage.h"

// Has the step leave its new images channels-last. No tensor changes. Call under the device's lock.
void lz_keep_images_channels_last(lz_recording *recording);

#endif  // LZ_RUNTIME_IMAGES_H_
