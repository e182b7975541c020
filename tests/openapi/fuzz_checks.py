"""Further checks for schemathesis, which loads this module by name."""

import schemathesis

from tests.openapi.support import ORDINARY_HEADERS, error_code


@schemathesis.check
def valid_input_is_refused_only_for_what_no_schema_says(ctx, response, case):
    if response.status_code == 400 and case.meta and case.meta.generation.mode.is_positive:
        reason = response.json()["error"]["details"].get("code")
        assert reason in ("CURSOR_INVALID", "SORT_FIELD_REPEATED"), reason


@schemathesis.check
def codes_and_headers_are_listed(ctx, response, case):
    operation = case.operation.definition.raw
    status = str(response.status_code)
    # It also tries the methods that a path lacks.
    if response.request.method != case.operation.method.upper():
        return
    if response.status_code >= 400:
        assert error_code(response) in operation["x-error-codes"][status]
    described = case.operation.responses.find_by_status_code(response.status_code)
    listed = {name.lower() for name, _ in described.headers.items()}
    unlisted = set(response.headers) - ORDINARY_HEADERS - listed
    assert not unlisted, unlisted
