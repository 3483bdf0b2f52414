"""The Celery worker: it claims a job, supervises the process that compiles it, and publishes the result."""
