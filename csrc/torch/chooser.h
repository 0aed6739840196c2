// Our place in the function that picks a backend for F.scaled_dot_product_attention.
#pragma once

#include <optional>
#include <string>

#include "core/select.h"

namespace sdpa_ext {

struct Switch {
  bool on = false;
  bool strict = false;
  bool automatic = true;  // No family was asked for, so PyTorch keeps what it does as well.
  Family family = Family::Flash;
};

Switch current_switch();
void set_switch(Switch);

// Takes the CPU's and the GPU's slot, and passes to their former holders every call that is not
// ours. Returns why the GPU's slot could not be taken, if it could not.
std::optional<std::string> install_chooser();

// Whether a chooser other than ours serves the PrivateUse1 device.
bool privateuse1_has_chooser();
void install_privateuse1_chooser();

}  // namespace sdpa_ext
