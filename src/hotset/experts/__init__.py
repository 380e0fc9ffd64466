"""Where experts live: a GPU's cache, RAM and the disk, and the policies that move them."""
