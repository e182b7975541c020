"""Create invoices, and the stand-in provider's books."""

import sqlalchemy as sa
from alembic import op

revision = "0002"
down_revision = "0001"


def upgrade() -> None:
    op.create_table(
        "invoices",
        sa.Column("id", sa.String(26), primary_key=True),
        sa.Column("owner", sa.String(32), nullable=False),
        sa.Column("cents", sa.Integer(), nullable=False),
        sa.Column("status", sa.Enum("OPEN", "PAID", "VOID", native_enum=False), nullable=False),
        sa.Column("charge", sa.String(26)),
    )
    op.create_table(
        "provider_charges",
        sa.Column("key", sa.String(36), primary_key=True),
        sa.Column("id", sa.String(26), nullable=False),
        sa.Column("cents", sa.Integer(), nullable=False),
        sa.Column("refund", sa.String(36)),
    )


def downgrade() -> None:
    op.drop_table("provider_charges")
    op.drop_table("invoices")
