"""The service's own Alembic migrations. Surefoot migrates its tables by itself."""

from pathlib import Path

from alembic import command
from alembic.config import Config


def alembic_config() -> Config:
    config = Config()
    config.set_main_option("script_location", str(Path(__file__).parent).replace("%", "%%"))
    return config


def upgrade() -> None:
    """Apply the migrations. If several workers start at once, one migrates and the others wait."""
    command.upgrade(alembic_config(), "head")
