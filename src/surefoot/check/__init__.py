"""The route table, the rules and the snapshot comparison of `surefoot check`.

None of them needs a database.
"""
