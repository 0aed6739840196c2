// The ops that users and PyTorch call. All reduce to sdpa_ext::_forward or sdpa_ext::_backward.
#pragma once

namespace sdpa_ext {

// Implements ATen's overrideable attention ops on the PrivateUse1 device. Later calls do nothing.
void register_privateuse1_kernels();

}  // namespace sdpa_ext
