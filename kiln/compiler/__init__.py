"""The compiler. It knows nothing of HTTP, Celery or the store; `pipeline.compile_model` is its entry."""
