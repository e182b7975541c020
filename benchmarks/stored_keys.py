"""Fills Surefoot's table directly, as a million real requests would take most of an hour."""

from sqlalchemy import Engine, text

# Copies of each caller's real row, so that new keys land all over the index, as they would.
_FILL = text("""
    INSERT INTO surefoot.idempotency_keys (
        tenant, principal, use_case, key_digest, request_hash, state, status, response,
        created_at, expires_at
    )
    SELECT tenant, principal, use_case,
        substring(sha256(key_digest || int4send(copy)) FOR length(key_digest)),
        request_hash, state, status, response, created_at, expires_at + 86400000 + copy
    FROM generate_series(1, :count) AS copy CROSS JOIN (
        SELECT DISTINCT ON (principal) * FROM surefoot.idempotency_keys
    ) AS original
    LIMIT :count
""")


def fill(engine: Engine, count: int) -> None:
    """Add `count` keys that stay live for a day."""
    with engine.connect().execution_options(isolation_level="AUTOCOMMIT") as connection:
        connection.execute(_FILL, {"count": count})
        # Or the round would pay for the filling.
        connection.exec_driver_sql("VACUUM ANALYZE surefoot.idempotency_keys")
        connection.exec_driver_sql("CHECKPOINT")


def count(engine: Engine) -> int:
    with engine.connect() as connection:
        return connection.scalar(text("SELECT count(*) FROM surefoot.idempotency_keys"))
