"""What the text of an app's statement says that it does."""

import re

# Spaces, brackets and comments, which may come before a statement's first word.
PREAMBLE = r"(?is)(?:\s|\(|--[^\n]*\n|/\*.*?\*/)*+"
CHANGES_ROWS = re.compile(
    PREAMBLE + r"(?:(?:insert|update|delete|merge|replace|truncate)\b"
    r"|with\b.*\b(?:insert\s+into|update\s+\S+\s+set|delete\s+from)\b)"
)
_ONLY_ADDS = re.compile(PREAMBLE + r"insert\b(?!.*\b(?:update|share)\b)")
_LOCKS_ROWS = re.compile(r"(?i)\bFOR (?:NO KEY |KEY )?(?:UPDATE|SHARE)\b|^\s*LOCK\b")
ENDS_TRANSACTION = re.compile(PREAMBLE + r"(?:commit|end|rollback|abort)(?:\s+\w+)?[\s;]*$")
SAVEPOINT = re.compile(PREAMBLE + r"savepoint\s+(\w+)")
BACK_TO = re.compile(PREAMBLE + r"rollback\s+to\s+(?:savepoint\s+)?(\w+)")
SETS = re.compile(PREAMBLE + r"(?:set|select\s+(?:pg_catalog\.)?set_config)\b")


def may_hold_up_others(statement: str) -> bool:
    """Whether it locks rows that were there before."""
    return not _ONLY_ADDS.match(statement) and takes_locks(statement)


def takes_locks(statement: str) -> bool:
    return bool(CHANGES_ROWS.match(statement) or _LOCKS_ROWS.search(statement))
