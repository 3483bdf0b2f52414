"""The database's identity, with which its blob store is stamped."""

import time
import uuid

import sqlalchemy as sa
from alembic import op

revision = "0003"
down_revision = "0002"


def upgrade() -> None:
    ownership = op.create_table(
        "ownership",
        sa.Column("id", sa.String(32), primary_key=True),
        sa.Column("has_store", sa.Boolean, nullable=False),
        sa.Column("tidied_at", sa.Double, nullable=False),
        sa.Column("spares_until", sa.Double, nullable=False),
    )
    connection = op.get_bind()
    # An earlier backup has no identity. If it has any of today's jobs it has the oldest, and is known by it.
    oldest = connection.scalar(sa.text("SELECT id FROM jobs ORDER BY created_at, id LIMIT 1"))
    last_used = connection.scalar(sa.text("SELECT max(coalesce(finished_at, created_at)) FROM jobs"))
    connection.execute(
        ownership.insert().values(
            id=oldest or uuid.uuid4().hex, has_store=False, tidied_at=last_used or time.time(), spares_until=0
        )
    )
