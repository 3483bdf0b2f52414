"""Unwell workers, jobs that were handed back, owners' turns, and the names of a job's files in its row."""

from collections import defaultdict

import sqlalchemy as sa
from alembic import op

revision = "0002"
down_revision = "0001"


def upgrade() -> None:
    op.add_column("workers", sa.Column("problem", sa.Text))
    op.add_column("jobs", sa.Column("setbacks", sa.Integer, nullable=False, server_default="0"))
    op.add_column("jobs", sa.Column("handed_back", sa.Text))
    op.add_column("jobs", sa.Column("file_names", sa.JSON))
    op.create_table(
        "turns",
        sa.Column("owner", sa.Text, primary_key=True),
        sa.Column("taken_at", sa.Double, nullable=False),
    )

    connection = op.get_bind()
    names: defaultdict[str, defaultdict[str, list[str]]] = defaultdict(lambda: defaultdict(list))
    query = "SELECT job_id, role, name FROM job_files WHERE role IN ('data', 'samples') ORDER BY position"
    for job_id, role, name in connection.execute(sa.text(query)):
        names[job_id][role].append(name)
    jobs = sa.table("jobs", sa.column("id"), sa.column("file_names", sa.JSON))
    for job_id, by_role in names.items():
        connection.execute(jobs.update().where(jobs.c.id == job_id).values(file_names=by_role))
