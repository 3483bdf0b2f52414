"""The child process of a compile, for the worker and for compiles without a server."""
