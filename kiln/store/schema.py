"""The tables as they are now. A change here needs a revision in `migrations/versions`.

Times are seconds since the epoch by the database's clock, so that hosts need not agree on the time.
"""

from sqlalchemy import (
    JSON,
    BigInteger,
    Boolean,
    Column,
    Double,
    ForeignKey,
    Index,
    Integer,
    MetaData,
    String,
    Table,
    Text,
)

metadata = MetaData()

jobs = Table(
    "jobs",
    metadata,
    Column("id", String(32), primary_key=True),
    Column("owner", Text, nullable=False),
    Column("model_id", Text),
    Column("request", Text, nullable=False),
    Column("target", Text, nullable=False),
    Column("queue", Text, nullable=False),
    Column("idempotency_key", Text),
    # Of the files and the request: tells a retry from another request under the same idempotency key.
    Column("request_digest", String(64)),
    # A cache entry's key is these two: a digest of owner, files and request, and the builder's fingerprint.
    Column("cache_key", String(64)),
    Column("fingerprint", JSON(none_as_null=True)),
    Column("cached", Boolean, nullable=False, default=False),
    Column("state", String(16), nullable=False),
    Column("stage", Text),
    Column("progress", Double, nullable=False, default=0),
    Column("attempts", Integer, nullable=False, default=0),
    Column("worker", Text),
    Column("cancel_requested", Boolean, nullable=False, default=False),
    Column("created_at", Double, nullable=False),
    Column("rung_at", Double),
    Column("started_at", Double),
    Column("heartbeat_at", Double),
    Column("lease_expires_at", Double),
    Column("finished_at", Double),
    Column("expires_at", Double),
    Column("summary", JSON(none_as_null=True)),
    Column("warnings", JSON, nullable=False, default=()),
    Column("error", JSON(none_as_null=True)),
    # How often storage failed it while the worker's own probes passed, and why it was last handed back.
    Column("setbacks", Integer, nullable=False, server_default="0"),
    Column("handed_back", Text),
    # Those of its data and samples, by role. They repeat job_files, so that a status poll is one query.
    Column("file_names", JSON),
    # For a comparison, the ids of its two jobs. It has no files, and `summary` holds its result.
    Column("compared", JSON(none_as_null=True)),
    Index("jobs_by_age", "created_at", "id"),
    Index("jobs_by_state", "state", "created_at", "id"),
    Index("jobs_by_owner", "owner", "created_at", "id"),
    Index("jobs_by_owner_and_state", "owner", "state", "created_at", "id"),
    Index("jobs_by_model_id", "model_id", "owner", "created_at", "id"),
    Index("jobs_by_idempotency_key", "owner", "idempotency_key", unique=True),
    Index("jobs_by_cache_key", "cache_key"),
    Index("jobs_by_expiry", "expires_at"),
)

# Several jobs may name one blob. A blob that no row names is garbage.
job_files = Table(
    "job_files",
    metadata,
    Column("job_id", ForeignKey("jobs.id", ondelete="CASCADE"), primary_key=True),
    Column("role", String(16), primary_key=True),
    Column("position", Integer, primary_key=True),
    Column("name", Text, nullable=False),
    Column("blob", String(32), nullable=False),
    Column("size", BigInteger, nullable=False),
    Column("sha256", String(64), nullable=False),
    Index("job_files_by_blob", "blob"),
)

# Heartbeats append here, so a log can be read while its job runs and outlives a killed worker.
job_logs = Table(
    "job_logs",
    metadata,
    Column("id", BigInteger().with_variant(Integer, "sqlite"), primary_key=True),
    Column("job_id", ForeignKey("jobs.id", ondelete="CASCADE"), nullable=False),
    Column("text", Text, nullable=False),
    Index("job_logs_by_job", "job_id", "id"),
)

workers = Table(
    "workers",
    metadata,
    Column("name", Text, primary_key=True),
    Column("targets", JSON, nullable=False),
    Column("fingerprint", JSON, nullable=False),
    Column("seen_at", Double, nullable=False),
    Column("problem", Text),  # why it takes no jobs
)

# When a job of each owner's last started.
turns = Table(
    "turns", metadata, Column("owner", Text, primary_key=True), Column("taken_at", Double, nullable=False)
)

# One row. `id` is the database's identity, and the stamp of its blob store.
ownership = Table(
    "ownership",
    metadata,
    Column("id", String(32), primary_key=True),
    Column("has_store", Boolean, nullable=False),  # whether it has ever seen a store with that stamp
    Column("tidied_at", Double, nullable=False),
    Column("spares_until", Double, nullable=False),  # Until then, no search for orphans removes any.
)
