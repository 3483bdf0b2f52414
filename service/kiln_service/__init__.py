"""The HTTP API. It stores uploads and reads job rows; it never imports the compiler or opens a model."""
