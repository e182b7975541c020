"""Create worklogs."""

import sqlalchemy as sa
from alembic import op

revision = "0001"
down_revision = None


def upgrade() -> None:
    op.create_table(
        "worklogs",
        sa.Column("id", sa.String(26), primary_key=True),
        sa.Column("owner", sa.String(32), nullable=False),
        sa.Column("title", sa.String(200), nullable=False),
        sa.Column("description", sa.Text()),
        sa.Column("status", sa.Enum("OPEN", "DONE", native_enum=False), nullable=False),
        sa.Column("minutes", sa.Integer()),
        sa.Column("reference", sa.String(200)),
        sa.Column("version", sa.Integer(), nullable=False),
        sa.Column("created_at", sa.DateTime(timezone=True), nullable=False),
        sa.Column("updated_at", sa.DateTime(timezone=True), nullable=False),
        sa.UniqueConstraint("owner", "reference", name="worklogs_reference"),
    )
    op.create_index("worklogs_by_created_at", "worklogs", ["owner", "created_at", "id"])
    op.create_index("worklogs_by_title", "worklogs", ["owner", "title", "id"])
    op.create_index("worklogs_by_minutes", "worklogs", ["owner", "minutes", "id"])
    op.create_index("worklogs_by_status", "worklogs", ["owner", "status", "created_at", "id"])


def downgrade() -> None:
    op.drop_table("worklogs")
