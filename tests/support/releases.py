"""Tests that rest on what a library does only from some release. `make test-oldest` skips them."""

from importlib.metadata import version

# A package, its first release with the behaviour, the behaviour, and parts of the tests' ids.
_NEEDS = [
    (
        "fastapi",
        (0, 118),
        "a `yield` dependency exits after the response",
        [
            "may_commit_what_follows_the_handlers_commit[async-fails",
            "may_commit_what_follows_the_handlers_commit[sync-fails",
            "test_a_dependency_that_commits_after_the_response_precedes_the_record",
            "test_a_test_may_override_the_session[",
            "-yield dependency-False-",
        ],
    ),
    ("fastapi", (0, 121), "Depends takes a scope", ["test_each_start_up_sees_the_overrides_of"]),
    (
        "fastapi",
        (0, 122),
        "HTTPBearer answers 401, not 403",
        [
            "test_unauthenticated_keeps_its_challenge",
            "-POST-/long-401]",
            "can_be_provoked[UNAUTHENTICATED]",
            "test_every_answer_of_a_write_is_documented[401",
            "test_a_key_without_a_token_is_a_401",
            "test_a_key_belongs_to_one_tenant_caller_and_use_case",
            "test_overrides_of_authentication_come_and_go",
        ],
    ),
    ("fastapi", (0, 128), "a scheme may be a partial", ["the_scheme_and_its_scopes[partial"]),
    (
        "starlette",
        (0, 50),
        "middleware gets its app by position, and the test client sends what a server would",
        [
            "keyed_and_limited[Mount(middleware=)]",
            "test_a_websocket_that_fails_authentication_is_refused_as_usual",
            "one_more_is_414[/v1/notes/1?q=]",
        ],
    ),
    (
        "sqlalchemy",
        (2, 0, 38),
        "an aiosqlite engine has a pool by default",
        [
            "leaves_nothing_in_the_pool[async-library-sqlite]",
            "leaves_nothing_in_the_pool[async-app-sqlite]",
            "writers_that_fill_the_pool_are_all_served[pool0",
        ],
    ),
]


def release_of(package: str) -> tuple[int, ...]:
    return tuple(int(part) for part in version(package).split(".") if part.isdigit())


# The reason to skip, by a part of a test's id.
SKIPPED = {
    part: f"needs {package} {'.'.join(map(str, first))}, where {behaviour}"
    for package, first, behaviour, parts in _NEEDS
    if release_of(package) < first
    for part in parts
}
