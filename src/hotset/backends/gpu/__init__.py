"""What any GPU needs, whoever made it: the memory layout, and the order of a step's work."""
