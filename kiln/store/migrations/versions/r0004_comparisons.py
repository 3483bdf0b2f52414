"""Jobs that compare two others."""

import sqlalchemy as sa
from alembic import op

revision = "0004"
down_revision = "0003"


def upgrade() -> None:
    op.add_column("jobs", sa.Column("compared", sa.JSON(none_as_null=True)))
