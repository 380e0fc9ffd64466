"""The op set, and the builder that records a model as a list of ops."""
