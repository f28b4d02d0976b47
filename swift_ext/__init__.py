"""trainfeed in ms-swift: the registration file, and the hooks that it switches on."""
