"""What the text of a statement says that it does."""

import pytest

from surefoot.db.statements import may_hold_up_others


@pytest.mark.parametrize(
    ("statement", "holds_up"),
    [
        ("SELECT count FROM stock", False),
        ("/* app */ INSERT INTO orders (updated_at)\nVALUES ($1)", False),
        ("INSERT INTO stock VALUES ($1)\nON CONFLICT (id) DO UPDATE SET count = 1", True),
        ("insert into orders select id from stock for share", True),
        ("SELECT count FROM stock FOR UPDATE", True),
        ("UPDATE stock SET count = count - 1", True),
        ("DELETE FROM stock", True),
    ],
)
def test_only_a_lock_on_rows_that_were_there_holds_up_others(statement, holds_up):
    assert may_hold_up_others(statement) is holds_up
